"""A model's chat format: its template, tokenizer and reply syntax, put together."""

import threading

from warmfront.chat.base import ChatFormat, Rendering, Reply, ReplyOptions
from warmfront.chat.constraint import Guide
from warmfront.chat.layout import Layout
from warmfront.chat.rendering import render
from warmfront.chat.reply import SampledReply, will_think
from warmfront.chat.template import Template
from warmfront.chat.vocabulary import Vocabulary
from warmfront.models.model import Model
from warmfront.prompt.model import Prompt


def load_chat_format(model: Model) -> ChatFormat:
    """Raises `InputError` if the model's template cannot hold a conversation."""
    template = Template(model.chat_template, model.template_tokens)
    return _TemplateFormat(Layout(template, Vocabulary(model)))


class _TemplateFormat:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._guide: Guide | None = None
        self._guide_lock = threading.Lock()

    def render(self, prompt: Prompt, options: ReplyOptions) -> Rendering:
        return render(prompt, self._layout, thinking=will_think(self._layout, options))

    def reply(self, prompt: Prompt, options: ReplyOptions) -> Reply:
        return SampledReply(prompt, options, self._layout, self._shared_guide)

    def _shared_guide(self) -> Guide:
        with self._guide_lock:
            self._guide = self._guide or Guide(self._layout.vocabulary)
            return self._guide
