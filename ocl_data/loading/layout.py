"""What a saved state records of a run: the data that it reads, and how its epochs are laid out."""

from ocl_data.loading.epochs.base import Epoch
from ocl_data.plan.state import Layout, Order
from ocl_data.shards import manifest


def layout_of(epoch: Epoch, num_workers: int) -> Layout:
    """Nothing that only saves work may enter it, so that such a change leaves states equal."""
    pipeline, plan, window = epoch.pipeline, epoch.plan, epoch.pipeline.window
    read = [one.source.read_fingerprint for one in pipeline.inputs]
    if window:
        shuffle, shards = "window", window.shards
    else:
        shuffle, shards = "global" if pipeline.options.shuffle else "stored", None
    return Layout(
        fingerprint=read[0] if len(read) == 1 else manifest.fingerprint(read),
        order=Order(plan.items.size, plan.bucketed_batches, shuffle, shards, pipeline.planned),
        world=epoch.share.world,
        batch=epoch.share.batch,
        workers=None if pipeline.planned else max(num_workers, 1),
        length=epoch.length,
        selection=manifest.fingerprint([plan.identity()]),
        whole_fingerprint=pipeline.fingerprint,
    )
