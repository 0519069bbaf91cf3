"""Steps that cut a video into clips that lie back to back."""

from collections.abc import Sequence

from ocl_data.errors import ConfigError, require_positive
from ocl_data.plan.seeds import derive_seed
from ocl_data.transforms.slicer import Slicer


class SplitConsecutive(Slicer):
    """Cuts `dim` into clips of `n_consecutive`. `drop_last` drops a shorter one at the end."""

    effect = Slicer.effect

    def __init__(
        self,
        n_consecutive: int,
        fields: Sequence[str],
        dim: int = 0,
        shuffle_buffer_size: int = 1000,
        drop_last: bool = True,
    ) -> None:
        super().__init__(fields, dim, shuffle_buffer_size)
        require_positive(n_consecutive=n_consecutive)
        self.n_consecutive, self.drop_last = n_consecutive, drop_last

    def count(self, length: int) -> int:
        return length // self.n_consecutive if self.drop_last else -(-length // self.n_consecutive)

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        return slot, range(length)[slot * self.n_consecutive : (slot + 1) * self.n_consecutive]


class SampleConsecutive(SplitConsecutive):
    """One of the full clips of `SplitConsecutive`, each as likely as any other."""

    effect = Slicer.effect

    def __init__(self, n_consecutive: int, fields: Sequence[str], dim: int = 0) -> None:
        super().__init__(n_consecutive, fields, dim, shuffle_buffer_size=1)

    def count(self, length: int) -> int:
        if length < self.n_consecutive:
            raise ConfigError(
                f"{self.fields[0]!r} has {length} frames, too few for a clip of "
                f"{self.n_consecutive}. Lower `n_consecutive`, or filter such videos out."
            )
        return 1

    def piece(self, key: str, length: int, slot: int, seed: int) -> tuple[int, range]:
        chosen = derive_seed(seed, "clip") % (length // self.n_consecutive)
        return super().piece(key, length, chosen, seed)
