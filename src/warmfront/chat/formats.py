"""A model's chat format: its template, tokenizer and reply syntax, put together."""

from datetime import date
from threading import Condition

from cachetools import LRUCache, cached

from warmfront.chat.base import ChatFormat, Rendering, Reply, ReplyOptions
from warmfront.chat.constraint import TokenIndex
from warmfront.chat.layout import ChatLayout
from warmfront.chat.rendering import render
from warmfront.chat.reply import SampledReply, will_think
from warmfront.chat.template import Template
from warmfront.chat.vocabulary import Vocabulary
from warmfront.models.model import Model
from warmfront.prompt.model import Prompt

_DAYS_KEPT = 32


def load_chat_format(model: Model) -> ChatFormat:
    """Raises `InputError` if the model's template cannot hold a conversation."""
    return _TemplateFormat(model)


class _TemplateFormat:
    def __init__(self, model: Model) -> None:
        self.prints_date = "strftime_now" in model.chat_template
        vocabulary = Vocabulary(model)

        @cached(LRUCache(_DAYS_KEPT), condition=Condition())
        def layout_on(day: date) -> ChatLayout:
            return ChatLayout(Template(model.chat_template, model.template_tokens, day), vocabulary)

        self._layout_on = layout_on
        self._layout = layout_on(date.today())
        # Built by the first reply that needs a grammar, while any others wait.
        self._index = cached({}, condition=Condition())(lambda: TokenIndex(vocabulary))

    def render(
        self, prompt: Prompt, options: ReplyOptions, *, day: date | None = None
    ) -> Rendering:
        layout = self._layout_on(day or date.today()) if self.prints_date else self._layout
        return render(prompt, layout, thinking=will_think(layout, options))

    def reply(self, prompt: Prompt, options: ReplyOptions) -> Reply:
        return SampledReply(prompt, options, self._layout, self._index)
