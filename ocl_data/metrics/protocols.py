"""Each paper's rules for scoring, as values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from types import MappingProxyType
from typing import Literal

from ocl_data.errors import ConfigError, require_choice, require_known, require_positive
from ocl_data.types import Kind

PER_FRAME = "image_"
PANOPTIC = ("pq", "sq", "rq")
DAVIS = ("j", "f", "j_and_f")
_SCORES = ("fg_ari", "ari", "mbo", "mbo_class", "miou", *PANOPTIC)


@dataclass(frozen=True)
class Protocol:
    """The rules by which slot masks are scored. `dataclasses.replace` makes a variant of one.

    Attributes:
        scores: Of `fg_ari`, `ari`, `mbo`, `mbo_class`, `miou`, `pq`, `sq` and `rq`. For video they
            count over all frames together, and with the prefix `image_` in each frame alone.
            Also DAVIS's `j`, `f` and `j_and_f`, for which ignored pixels are always erased.
        recipe: Batches must name this recipe in their field `protocol`. None takes any batch.
        size: The side that the true masks must have. None takes any.
        video: Whether masks have an axis of frames.
        instances: The field with the objects' ids. 0 is the background, or for the panoptic
            scores a crowd. It may hold planes if the batch's kinds say so, and a pixel in
            several objects is then ignored.
        classes: The field with class ids, for `mbo_class`.
        ignore: The boolean field of ignored pixels, if there is one.
        void: An id, such as 255, whose pixels are ignored too. Without a `recipe`, so are those
            of the void id that the batch's kinds declare.
        upsample: How slot masks are enlarged before the best slot is chosen.
        ignored_as: "left_out" counts ignored pixels nowhere. With "no_segment" they enlarge the
            slots that cover them. With "background" they are that, in a slot of their own.
        never_ignore: The scores that pay no heed to `ignore`.
        background_in: The scores for which the background is a segment like an object. An `ari`
            that is not among them leaves the background out.
        without_objects: What `fg_ari` does with a sample without objects: "skip" it, or count
            "one". A sample whose objects are all ignored counts as 1 either way.
        fewest_segments: `ari` skips a sample with fewer.
        keep_empty_ids: Whether an id below the highest counts, with IoU 0, if it has no pixel.
        all_skipped: The score if all samples are skipped. None is NaN.
        count_surplus_slots: Whether `miou` also counts, as 0, each slot that wins pixels and has
            no segment of its own.
        most_slots: `j` and `f` refuse a video in which a slot beyond this number wins a pixel.
        kind: That of the true masks if the batch declares none, such as "planes:background".
        pixels: A field ...,H,W that shows all of the true masks, perhaps squeezed. Slot masks may
            then also have its proportions.
        dataset: The dataset config on which `ocl_data.evaluate` runs the protocol.
    """

    scores: tuple[str, ...] = ("fg_ari", "mbo", "miou")
    recipe: str | None = None
    size: int | None = None
    video: bool = False
    instances: str = "instance_mask"
    classes: str = "class_mask"
    ignore: str | None = None
    void: int | None = None
    upsample: Literal["bilinear", "nearest-exact"] = "bilinear"
    ignored_as: Literal["left_out", "no_segment", "background"] = "left_out"
    never_ignore: tuple[str, ...] = ()
    background_in: tuple[str, ...] = ("ari", "image_ari")
    without_objects: Literal["skip", "one"] = "skip"
    fewest_segments: int = 1
    keep_empty_ids: bool = False
    all_skipped: float | None = None
    count_surplus_slots: bool = False
    most_slots: int | None = None
    kind: str | None = None
    pixels: str | None = None
    dataset: str | None = None

    def __post_init__(self) -> None:
        known = (*_SCORES, *DAVIS, *(PER_FRAME + name for name in _SCORES))
        for name in ("scores", "never_ignore", "background_in"):
            given = getattr(self, name)
            names = (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))
            require_known(f"`{name}`", names, known)
            object.__setattr__(self, name, names)
        if not self.scores:
            raise ConfigError(f"`scores` is empty. Name some of {[*_SCORES, *DAVIS]}.")
        if not self.video and any(name.startswith(PER_FRAME) for name in self.scores):
            raise ConfigError(f"The scores `{PER_FRAME}...` are of frames. Set `video` to true.")
        if self.void is not None and not isinstance(self.void, Integral):
            raise ConfigError(f"`void` is one id, such as 255, not {self.void!r}.")
        if self.kind is not None and Kind.parse(self.kind).name not in ("ids", "planes"):
            raise ConfigError(f"`kind` is that of ids or of planes, not {self.kind!r}.")
        require_positive(
            size=self.size, fewest_segments=self.fewest_segments, most_slots=self.most_slots
        )
        require_choice("upsample", self.upsample, ("bilinear", "nearest-exact"))
        require_choice("ignored_as", self.ignored_as, ("left_out", "no_segment", "background"))
        require_choice("without_objects", self.without_objects, ("skip", "one"))

    def field_of(self, score: str) -> str:
        """The field with the true masks for one of the `scores`."""
        return self.classes if score.endswith("mbo_class") else self.instances


_SPOT = Protocol(
    ("fg_ari", "mbo", "mbo_class", "miou"),
    size=320,
    ignore="ignore_mask",
    without_objects="one",
    all_skipped=0.0,
    dataset="coco",
)
_YTVIS = Protocol(
    ("fg_ari", "mbo", "image_fg_ari", "image_mbo"),
    video=True,
    instances="segmentations",
    dataset="ytvis2021",
)
_MOVI = replace(_YTVIS, without_objects="one", dataset="movi_c")
_DINOSAUR = replace(_SPOT, size=224, classes="segmentation_mask", ignore=None, kind="planes")
_SYNTHETIC = Protocol(
    ("fg_ari", "mbo"),
    size=128,
    instances="mask",
    without_objects="one",
    all_skipped=0.0,
    kind="planes:background",
)
_PAPERS = {
    "spot_coco": _SPOT,
    "spot_voc": replace(_SPOT, dataset="voc2012_trainaug"),
    "dinosaur_coco_320": replace(_SPOT, never_ignore=("mbo_class",)),
    "dinosaur_coco": _DINOSAUR,
    "dinosaur_voc": replace(_DINOSAUR, dataset="voc2012_trainaug"),
    "dinosaur_movi": replace(_SYNTHETIC, dataset="movi_c_image"),
    "slot_attention_clevr": replace(_SYNTHETIC, dataset="clevr"),
    "clevrtex": Protocol(
        ("fg_ari", "miou"),
        size=128,
        instances="mask",
        background_in=("miou",),
        without_objects="one",
        count_surplus_slots=True,
        dataset="clevrtex",
    ),
    "videosaur_coco": Protocol(("fg_ari", "mbo"), size=224, ignore="ignore_mask", dataset="coco"),
    "slotdiffusion_coco": replace(
        _SPOT, size=224, ignored_as="background", background_in=("miou",), keep_empty_ids=True
    ),
    "ocb_coco": Protocol(
        ("fg_ari", "ari", "mbo", "miou"),
        size=256,
        ignore="ignore_mask",
        ignored_as="no_segment",
        background_in=("ari", "mbo", "miou"),
        dataset="coco_panoptic",
    ),
    "ctrlo_coco_panoptic": Protocol(
        ("ari", *PANOPTIC),
        size=320,
        ignore="ignore_mask",
        background_in=(),
        fewest_segments=2,
        dataset="coco_panoptic",
    ),
    "videosaur_movi": replace(_MOVI, size=224),
    "slotcontrast_movi": replace(_MOVI, size=336),
    "videosaur_ytvis": replace(_YTVIS, size=224),
    "slotcontrast_ytvis": replace(_YTVIS, size=518),
    "davis_unsupervised": Protocol(
        DAVIS,
        video=True,
        instances="segmentations",
        void=255,
        pixels="video",
        most_slots=20,
        dataset="davis_unsupervised",
    ),
}
PROTOCOLS: Mapping[str, Protocol] = MappingProxyType(
    {name: replace(protocol, recipe=name) for name, protocol in _PAPERS.items()}
)
"""The papers' protocols, each under the name of its recipe."""
