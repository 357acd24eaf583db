"""The writers of event files."""

from __future__ import annotations

import functools
import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from rillflow.nn.modules.module import Module
from rillflow.utils.tensorboard import _graph, _pictures, _projector, summary
from rillflow.utils.tensorboard._library import messages, module

__all__ = ["FileWriter", "SummaryWriter"]


@functools.cache
def _default_bins() -> list[float]:
    """Edges that grow by a tenth from 1e-12 to 1e20, on both sides of zero."""
    edges = [1e-12]
    while edges[-1] * 1.1 < 1e20:
        edges.append(edges[-1] * 1.1)
    return [*(-x for x in reversed(edges)), 0.0, *edges]


class FileWriter:
    """Writes TensorBoard's own messages to one event file, from another thread."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        writer = module("summary.writer.event_file_writer").EventFileWriter
        self._open = functools.partial(writer, str(log_dir), max_queue, flush_secs, filename_suffix)
        self.event_writer = self._open()

    def get_logdir(self) -> str:
        """The folder of the file."""
        return self.event_writer.get_logdir()

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        """Write an `Event`, at `walltime` or else now."""
        event.step = event.step if step is None else int(step)
        event.wall_time = walltime if walltime is not None else time.time()
        self.event_writer.add_event(event)

    def add_summary(
        self, summary: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Write a `Summary`."""
        self.add_event(messages("event").Event(summary=summary), global_step, walltime)

    def flush(self) -> None:
        """Wait until all is in the file."""
        self.event_writer.flush()

    def close(self) -> None:
        """Flush the file, and close it."""
        self.event_writer.close()

    def reopen(self) -> None:
        """After `close`, go on in a new file."""
        self.event_writer = self._open()


class SummaryWriter:
    """Writes a run's numbers, pictures and more to a folder, for TensorBoard.

    `log_dir` is by default a new folder in `runs`, whose name ends in `comment`. A run that resumes
    gives `purge_step`, which hides the earlier events from that step on. Events are written when
    `max_queue` wait, and after `flush_secs`. Values may be tensors, arrays or numbers. Each has a
    `global_step`, and a `walltime` that is by default the present.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        run = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        self.log_dir = log_dir or os.path.join("runs", run)
        self.purge_step, self.max_queue, self.flush_secs = purge_step, max_queue, flush_secs
        self.filename_suffix = filename_suffix
        self.default_bins = list(_default_bins())
        self.file_writer: FileWriter | None = None
        self.all_writers: dict[str, FileWriter] | None = None
        self._get_file_writer()

    def _writer_in(self, folder: str) -> FileWriter:
        writers = self.all_writers = self.all_writers or {}
        if folder not in writers:
            options = self.max_queue, self.flush_secs, self.filename_suffix
            writers[folder] = FileWriter(folder, *options)
        return writers[folder]

    def _get_file_writer(self) -> FileWriter:
        """The run's own writer. After `close`, it is a new one."""
        if self.file_writer is None:
            self.file_writer = self._writer_in(str(self.log_dir))
            if self.purge_step is not None:
                for fields in (
                    {"file_version": "brain.Event:2"},
                    {"session_log": {"status": "START"}},
                ):
                    self.file_writer.add_event(messages("event").Event(**fields), self.purge_step)
                self.purge_step = None
        return self.file_writer

    def _add(self, made: Any, step: int | None = None, walltime: float | None = None) -> None:
        self._get_file_writer().add_summary(made, step, walltime)

    def get_logdir(self) -> str | os.PathLike[str]:
        """The run's folder."""
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log a number. `new_style` stores it as a tensor, which may have `double_precision`."""
        made = summary.scalar(tag, scalar_value, None, new_style, double_precision)
        self._add(made, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log numbers that share a chart. Each is a run in a folder of its own."""
        for tag, value in tag_scalar_dict.items():
            made = summary.scalar(main_tag, value)
            folder = f"{self.log_dir}/{main_tag.replace('/', '_')}_{tag}"
            self._writer_in(folder).add_summary(made, global_step, walltime)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Log a whole tensor."""
        self._add(summary.tensor_proto(tag, tensor), global_step, walltime)

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log Markdown."""
        self._add(summary.text(tag, text_string), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log a histogram. `bins` is as in NumPy; by default they widen away from zero."""
        bins = self.default_bins if isinstance(bins, str) and bins == "tensorflow" else bins
        self._add(summary.histogram(tag, values, bins, max_bins), global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log a histogram from its statistics, and each bucket's upper limit and count."""
        fields = min, max, num, sum, sum_squares, bucket_limits, bucket_counts
        self._add(summary.histogram_raw(tag, *fields), global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log a picture of bytes, or of values from 0 to 1. `dataformats` names its axes."""
        self._add(summary.image(tag, img_tensor, dataformats=dataformats), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch of pictures, in rows of eight."""
        self._add(summary.image(tag, img_tensor, dataformats=dataformats), global_step, walltime)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: str | Sequence[str] | None = None,
    ) -> None:
        """Log a picture with boxes, each a row of left, top, right and bottom."""
        labels = [labels] if isinstance(labels, str) else labels
        made = summary.image_boxes(tag, img_tensor, box_tensor, rescale, dataformats, labels)
        self._add(made, global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: int | None = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Log a Matplotlib figure, or a list of equally large ones."""
        figures = figure if isinstance(figure, list) else [figure]
        pixels = np.stack([_pictures.render(x, close) for x in figures])
        self.add_images(tag, pixels, global_step, walltime, "NHWC")

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: int | None = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        """Log a batch of films whose axes are NTCHW, as a GIF."""
        self._add(summary.video(tag, vid_tensor, fps), global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: int | None = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Log one channel of sound, whose samples run from -1 to 1."""
        self._add(summary.audio(tag, snd_tensor, sample_rate), global_step, walltime)

    def add_graph(
        self,
        model: Module,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """Log the primitives that one call of a model runs in evaluation mode, by their modules.

        `verbose` prints them. `use_strict_trace` is a hint for PyTorch's tracer, and does nothing.
        """
        graph = _graph.graph_of(model, input_to_model)
        if verbose:
            print(*(f"{x.name} = {x.op}({', '.join(x.input)})" for x in graph.node), sep="\n")
        event = messages("event").Event(graph_def=graph.SerializeToString())
        self._get_file_writer().add_event(event)

    def add_embedding(
        self,
        mat: Any,
        metadata: Sequence[Any] | None = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Give the projector a point for each row, with labels and NCHW pictures.

        With `metadata_header`, each label is a row of those columns.
        """
        folder, step = self._get_file_writer().get_logdir(), int(global_step or 0)
        _projector.write(folder, mat, metadata, label_img, step, tag, metadata_header)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: int | None = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log the precision-recall curve of binary labels and their predicted probabilities."""
        made = summary.pr_curve(tag, labels, predictions, num_thresholds, weights)
        self._add(made, global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: int | None = None,
        num_thresholds: int = 127,
        weights: None = None,
        walltime: float | None = None,
    ) -> None:
        """Log a precision-recall curve from its values at each threshold."""
        positives = true_positive_counts, false_positive_counts
        negatives = true_negative_counts, false_negative_counts
        rest = precision, recall, num_thresholds, weights
        self._add(summary.pr_curve_raw(tag, *positives, *negatives, *rest), global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log batches of points in space, with any colours and triangles: each is (B, N, 3)."""
        self._add(summary.mesh(tag, vertices, colors, faces, config_dict), global_step, walltime)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Any]]) -> None:
        """Lay out charts: `{category: {title: ["Multiline" or "Margin", tags]}}`."""
        self._add(summary.custom_scalars(layout))

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Lay out one chart of several scalars."""
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Lay out one chart of a scalar, and its lower and upper bounds."""
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        """Log hyperparameters and their results, in a folder named `run_name` or by the time."""
        made = [*summary.hparams(hparam_dict, metric_dict, hparam_domain_discrete)]
        made += [summary.scalar(name, value) for name, value in metric_dict.items()]
        with SummaryWriter(os.path.join(self.log_dir, run_name or str(time.time()))) as run:
            for part in made:
                run._add(part, global_step)

    def flush(self) -> None:
        """Wait until all is in the files."""
        for writer in (self.all_writers or {}).values():
            writer.flush()

    def close(self) -> None:
        """Flush the files, and close them. Later events go to new ones."""
        for writer in (self.all_writers or {}).values():
            writer.close()
        self.file_writer = self.all_writers = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
