"""Plumbing: files, progress, ranks, seeding, devices and torch's private names."""
