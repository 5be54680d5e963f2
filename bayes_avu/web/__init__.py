"""The review page: a server on loopback, and the static files that it serves.

It needs the extra `review`. It calls the job, and nothing below it.
"""
