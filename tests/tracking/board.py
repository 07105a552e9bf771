"""What TensorBoard's own loader makes of a log folder."""

import io
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray


def shown_in(folder):
    """The `numbers`, rendered `texts` and `images` of its one run, each as (step, value) by tag."""
    runs = EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory(str(folder)).Reload()
    ((name, tags),) = runs.Runs().items()
    shown = SimpleNamespace(name=name, times=[])
    shown.numbers, shown.texts, shown.images = (defaultdict(list) for _ in range(3))
    for tag in tags["tensors"]:
        plugin = runs.SummaryMetadata(name, tag).plugin_data.plugin_name
        for event in runs.Tensors(name, tag):
            step, value = event.step, event.tensor_proto
            shown.times.append(event.wall_time)
            if plugin == "scalars":
                shown.numbers[tag].append((step, make_ndarray(value).item()))
            elif plugin == "text":
                shown.texts[tag].append((step, markdown_to_safe_html(value.string_val[0])))
            else:
                image = Image.open(io.BytesIO(value.string_val[2]))
                shown.images[tag].append((step, np.asarray(image).tolist()))
    return shown
