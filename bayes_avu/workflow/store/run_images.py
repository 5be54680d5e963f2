"""A run's own images, found again in their source and checked against its record."""

from bayes_avu.data.images import Images, Source
from bayes_avu.data.sources import open_source
from bayes_avu.workflow.config.recipe import ResolvedData
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder


class RunImages:
    """Their classes are numbered as the run numbers them, whatever the source has gained since."""

    def __init__(
        self,
        folder: RunFolder,
        record: RunRecord,
        data: ResolvedData | None = None,
        source: Source | None = None,
    ) -> None:
        self.folder, self.record, self.data = folder, record, data or record.recipe.data
        self.membership = folder.read_membership(record)
        self.source = source or open_source(
            self.data.path, self.data.download_folder, known=record.class_names
        )
        # Format 1 knows only that something changed. A file's name at least holds its class.
        unverifiable = not self.membership.contents and not self.source.splits["train"].on_disk
        if unverifiable and self.source.fingerprint() != record.data_fingerprint:
            raise ValueError(
                f"the images in {self.data.path} are not those that the run began with"
            )

    def split(self, name: str, limit: int | None = None, decode: bool = True) -> Images:
        """With `decode`, as pixels if they fit in memory."""
        found = self.source.select(self.membership.names[name]).sample(limit)
        found = found.renumbered(self.source.class_names, self.record.class_names)
        skipping, decoding = self.data.skip_unreadable, self.record.preprocessing.decoding
        ready = (
            found.decoded(skip_unreadable=skipping, check=skipping, **decoding) if decode else found
        )
        self.membership.check(name, Source({name: found}).select(ready.names.tolist()))
        return ready
