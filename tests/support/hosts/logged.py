"""Read back the text that TensorBoard's writer and an offline W&B have stored."""

from html.parser import HTMLParser

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html


def environment(folder):
    """For a command under `isolation.run`, which also keeps W&B offline."""
    names = ("TENSORBOARD_DIR", "TENSORBOARD_LOGGING_DIR", "WANDB_DIR")
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off", "WANDB_X_DISABLE_STATS": "true"}
    return dict.fromkeys(names, str(folder)) | quiet


class _Paragraphs(HTMLParser):
    """What a browser shows. Any element but a paragraph is text that has acted as markup."""

    def __init__(self, html):
        super().__init__()
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, _):
        assert tag in ("p", "base", "link"), tag  # W&B adds the last two, before the text
        assert tag == "p" or not self.texts
        self.texts += [""] * (tag == "p")

    def handle_data(self, data):
        self.texts[-1] += data.strip("\n")


def in_tensorboard(folder, name):
    """The sentences by step, as TensorBoard's own Markdown renderer shows them."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    found = events.Tensors(f"gradloc/text/{name}/text_summary")
    return {each.step: _Paragraphs(markdown_to_safe_html(each.tensor_proto.string_val[0])).texts for each in found}


def in_wandb(folder, name):
    """The sentences by W&B's own step."""
    files = folder.glob(f"wandb/offline-run-*/files/media/html/gradloc/text/{name}_*.html")
    return dict(sorted((int(each.name.split("_")[1]), _Paragraphs(each.read_text()).texts) for each in files))
