"""TensorBoard's `Summary` messages, made of tensors. `SummaryWriter`'s methods describe them."""

from __future__ import annotations

import io
import json
import math
import wave
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow.utils.tensorboard import _pictures
from rillflow.utils.tensorboard._library import as_array, messages, module

__all__ = [
    "audio", "custom_scalars", "histogram", "histogram_raw", "hparams", "image", "image_boxes",
    "mesh", "pr_curve", "pr_curve_raw", "scalar", "tensor_proto", "text", "video",
]  # fmt: skip


def _summary(tag: str, **fields: Any) -> Any:
    return messages("summary").Summary(value=[{"tag": tag, **fields}])


def _for_plugin(name: str, content: Any = None) -> dict[str, Any]:
    encoded = b"" if content is None else content.SerializeToString()
    return {"plugin_data": {"plugin_name": name, "content": encoded}}


def _shape(sizes: Sequence[int]) -> dict[str, Any]:
    return {"dim": [{"size": size} for size in sizes]}


def _floats(array: np.ndarray) -> dict[str, Any]:
    values = array.astype(float).ravel().tolist()
    return {"dtype": "DT_FLOAT", "tensor_shape": _shape(array.shape), "float_val": values}


def _number(name: str, value: Any) -> float:
    if (array := as_array(name, value)).size != 1:
        raise ValueError(f"{name} must be one number, got shape {array.shape}")
    return float(array.item())


def scalar(
    name: str,
    tensor: Any,
    collections: object = None,
    new_style: bool = False,
    double_precision: bool = False,
) -> Any:
    """One number. `collections` is a hint for TensorFlow, and does nothing."""
    number = _number(f"the scalar {name!r}", tensor)
    if not new_style:
        return _summary(name, simple_value=number)
    dtype, field = ("DT_DOUBLE", "double_val") if double_precision else ("DT_FLOAT", "float_val")
    stored = {"dtype": dtype, field: [number]}
    return _summary(name, tensor=stored, metadata=_for_plugin("scalars"))


def tensor_proto(tag: str, tensor: Any) -> Any:
    """A whole tensor."""
    stored = module("util.tensor_util").make_tensor_proto(as_array("tensor", tensor))
    return _summary(tag, tensor=stored, metadata=_for_plugin("tensor"))


def text(tag: str, text: str) -> Any:
    """Markdown."""
    if not isinstance(text, str):
        raise TypeError(f"the text {tag!r} must be a string, not {describe(text)}")
    stored = {"dtype": "DT_STRING", "tensor_shape": _shape([1]), "string_val": [text.encode()]}
    return _summary(f"{tag}/text_summary", tensor=stored, metadata=_for_plugin("text"))


def histogram_raw(
    name: str,
    min: Any,
    max: Any,
    num: Any,
    sum: Any,
    sum_squares: Any,
    bucket_limits: Any,
    bucket_counts: Any,
) -> Any:
    """A histogram from its statistics, and each bucket's upper limit and count."""
    limits, counts = (as_array("a bucket", x).tolist() for x in (bucket_limits, bucket_counts))
    if len(limits) != len(counts):
        raise ValueError(f"there are {len(limits)} bucket_limits for {len(counts)} bucket_counts")
    statistics = {"min": min, "max": max, "num": num, "sum": sum, "sum_squares": sum_squares}
    fields = {key: _number(key, value) for key, value in statistics.items()}
    return _summary(name, histo={**fields, "bucket_limit": limits, "bucket": counts})


def histogram(name: str, values: Any, bins: Any, max_bins: int | None = None) -> Any:
    """A histogram with NumPy's `bins`. Neighbours are joined to leave at most `max_bins`."""
    x = as_array("values", values).astype(float).ravel()
    counts, edges = np.histogram(x, bins)
    if not counts.any():
        raise ValueError(
            f"the histogram {name!r} is empty: none of its {x.size} values is in a bin"
        )
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), math.ceil(len(counts) / max_bins))
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    first, last = np.flatnonzero(counts)[[0, -1]]
    # Only upper limits are stored, so an empty bucket in front gives the lowest edge.
    buckets = edges[first : last + 2], [0, *counts[first : last + 1]]
    return histogram_raw(name, x.min(), x.max(), x.size, x.sum(), x @ x, *buckets)


def _encoded(tag: str, picture: Any, format: str, **options: Any) -> Any:
    content = _pictures.encode(picture, format, **options)
    size = {"height": picture.height, "width": picture.width, "colorspace": len(picture.mode)}
    return _summary(tag, image={**size, "encoded_image_string": content})


def _rescaled(picture: Any, factor: float) -> Any:
    return picture.resize([max(int(size * factor), 1) for size in picture.size])


def image(tag: str, tensor: Any, rescale: float = 1, dataformats: str = "NCHW") -> Any:
    """A picture, or a batch in rows of eight."""
    return _encoded(
        tag, _rescaled(_pictures.sheet("the image", tensor, dataformats), rescale), "png"
    )


def image_boxes(
    tag: str,
    tensor_image: Any,
    tensor_boxes: Any,
    rescale: float = 1,
    dataformats: str = "CHW",
    labels: Sequence[str] | None = None,
) -> Any:
    """A picture with boxes, each a row of left, top, right and bottom."""
    picture = _pictures.sheet("the image", tensor_image, dataformats)
    _pictures.draw_boxes(picture, as_array("boxes", tensor_boxes).reshape(-1, 4), labels)
    return _encoded(tag, _rescaled(picture, rescale), "png")


def video(tag: str, tensor: Any, fps: float = 4) -> Any:
    """Films whose axes are NTCHW, as one GIF."""
    first, *rest = _pictures.frames("the video", tensor)
    return _encoded(
        tag, first, "gif", save_all=True, append_images=rest, duration=1000 / fps, loop=0
    )


def audio(tag: str, tensor: Any, sample_rate: int = 44100) -> Any:
    """One channel of sound. Samples are clipped to lie from -1 to 1."""
    if (samples := np.atleast_1d(as_array("the sound", tensor).squeeze())).ndim != 1:
        raise ValueError(f"the sound must have one channel, got shape {samples.shape}")
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
        sound.writeframes((samples.astype(float).clip(-1, 1) * 32767).astype(np.int16).tobytes())
    form = {"sample_rate": sample_rate, "num_channels": 1, "length_frames": len(samples)}
    content = {"encoded_audio_string": file.getvalue(), "content_type": "audio/wav"}
    return _summary(tag, audio=form | content)


def pr_curve_raw(
    tag: str,
    tp: Any,
    fp: Any,
    tn: Any,
    fn: Any,
    precision: Any,
    recall: Any,
    num_thresholds: int = 127,
    weights: None = None,
) -> Any:
    """A precision-recall curve from its counts at each threshold."""
    if weights is not None:
        raise ValueError("pr_curve_raw: weights cannot be applied to counts; weigh the counts")
    table = np.stack([as_array("a count", x) for x in (tp, fp, tn, fn, precision, recall)])
    content = module("plugins.pr_curve.plugin_data_pb2").PrCurvePluginData(
        num_thresholds=num_thresholds
    )
    return _summary(tag, tensor=_floats(table), metadata=_for_plugin("pr_curves", content))


def pr_curve(
    tag: str, labels: Any, predictions: Any, num_thresholds: int = 127, weights: Any = None
) -> Any:
    """A precision-recall curve, at up to 127 even thresholds from 0 to 1."""
    count = min(num_thresholds, 127)
    truth = as_array("labels", labels).astype(float)
    buckets = np.floor(as_array("predictions", predictions) * (count - 1))
    weight = 1.0 if weights is None else as_array("weights", weights)

    def at_least(shares: np.ndarray) -> np.ndarray:
        counts, _ = np.histogram(buckets, count, (0, count - 1), weights=shares * weight)
        return counts[::-1].cumsum()[::-1]

    tp, fp = at_least(truth), at_least(1 - truth)
    precision, recall = tp / np.maximum(tp + fp, 1e-7), tp / max(tp[0], 1e-7)
    return pr_curve_raw(tag, tp, fp, fp[0] - fp, tp[0] - tp, precision, recall, count)


def mesh(
    tag: str,
    vertices: Any,
    colors: Any,
    faces: Any,
    config_dict: Mapping[str, Any] | None,
    display_name: str | None = None,
    description: str | None = None,
) -> Any:
    """Batches of points in space, with any colours and triangles."""
    plugin, kinds = module("plugins.mesh.metadata"), module("plugins.mesh.plugin_data_pb2")
    given = {"VERTEX": vertices, "FACE": faces, "COLOR": colors}
    parts = {getattr(kinds.MeshPluginData, k): x for k, x in given.items() if x is not None}
    present, config = plugin.get_components_bitmask(list(parts)), dict(config_dict or {})
    summary = messages("summary").Summary()
    for kind, part in parts.items():
        if (array := as_array("a mesh", part)).ndim != 3 or array.shape[-1] != 3:
            raise ValueError(f"a mesh's parts must have shapes (B, N, 3), got {array.shape}")
        details = present, array.shape, description, json.dumps(config, sort_keys=True)
        metadata = plugin.create_summary_metadata(tag, display_name, kind, *details)
        name = plugin.get_instance_name(tag, kind)
        summary.value.add(tag=name, tensor=_floats(array), metadata=metadata)
    return summary


def _chart(title: str, kind: str, tags: Sequence[str]) -> dict[str, Any]:
    if kind != "Margin":
        return {"title": title, "multiline": {"tag": tags}}
    if len(tags) != 3:
        raise ValueError(f"a margin chart takes a value, a lower and an upper tag, got {tags}")
    series = dict(zip(("value", "lower", "upper"), tags, strict=True))
    return {"title": title, "margin": {"series": [series]}}


def custom_scalars(layout: Mapping[str, Mapping[str, Any]]) -> Any:
    """Charts of several scalars: `{category: {title: ["Multiline" or "Margin", tags]}}`."""
    categories = [
        {"title": category, "chart": [_chart(title, *chart) for title, chart in charts.items()]}
        for category, charts in layout.items()
    ]
    content = module("plugins.custom_scalar.layout_pb2").Layout(category=categories)
    stored = {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [content.SerializeToString()]}
    metadata = _for_plugin("custom_scalars")
    return _summary("custom_scalars__config__", tensor=stored, metadata=metadata)


def _setting(name: str, value: Any) -> tuple[str, dict[str, Any]]:
    """A hyperparameter's type, and its value as protobuf's `Value`."""
    if isinstance(value, str):
        return "DATA_TYPE_STRING", {"string_value": value}
    if not isinstance(value, int | float | np.number | np.bool_ | Tensor):
        raise ValueError(
            f"the hyperparameter {name!r} must be a number, a string or a tensor, not"
            f" {describe(value)}"
        )
    return "DATA_TYPE_FLOAT64", {"number_value": _number(name, value)}


def hparams(
    hparam_dict: Mapping[str, Any] | None = None,
    metric_dict: Mapping[str, Any] | None = None,
    hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
) -> tuple[Any, Any, Any]:
    """Three summaries: of an experiment, and of the start and the end of one of its runs."""
    plugin = module("plugins.hparams.plugin_data_pb2").HParamsPluginData
    start, infos = plugin(session_start_info={}), []
    for name, value in (hparam_dict or {}).items():
        if value is not None:
            kind, stored = _setting(name, value)
            entry = start.session_start_info.hparams[name]
            entry.CopyFrom(type(entry)(**stored))
            infos.append({"name": name, "type": kind})
    experiment = plugin(experiment={"hparam_infos": infos})
    for info in experiment.experiment.hparam_infos:
        for value in (hparam_domain_discrete or {}).get(info.name, ()):
            info.domain_discrete.values.add(**_setting(info.name, value)[1])
    for name in metric_dict or ():
        experiment.experiment.metric_infos.add(name={"tag": name})
    end = plugin(session_end_info={"status": "STATUS_SUCCESS"})
    return (
        _summary("_hparams_/experiment", metadata=_for_plugin("hparams", experiment)),
        _summary("_hparams_/session_start_info", metadata=_for_plugin("hparams", start)),
        _summary("_hparams_/session_end_info", metadata=_for_plugin("hparams", end)),
    )
