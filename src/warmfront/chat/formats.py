"""A model's chat format: its template, tokenizer and reply syntax, put together."""

from threading import Condition

from cachetools import cached

from warmfront.chat.base import ChatFormat, Rendering, Reply, ReplyOptions
from warmfront.chat.constraint import TokenIndex
from warmfront.chat.layout import ChatLayout
from warmfront.chat.rendering import render
from warmfront.chat.reply import SampledReply, will_think
from warmfront.chat.template import Template
from warmfront.chat.vocabulary import Vocabulary
from warmfront.models.model import Model
from warmfront.prompt.model import Prompt


def load_chat_format(model: Model) -> ChatFormat:
    """Raises `InputError` if the model's template cannot hold a conversation."""
    template = Template(model.chat_template, model.template_tokens)
    return _TemplateFormat(ChatLayout(template, Vocabulary(model)))


class _TemplateFormat:
    def __init__(self, layout: ChatLayout) -> None:
        self._layout = layout
        # Built by the first reply that needs a grammar, while any others wait.
        self._index = cached({}, condition=Condition())(lambda: TokenIndex(layout.vocabulary))

    def render(self, prompt: Prompt, options: ReplyOptions) -> Rendering:
        return render(prompt, self._layout, thinking=will_think(self._layout, options))

    def reply(self, prompt: Prompt, options: ReplyOptions) -> Reply:
        return SampledReply(prompt, options, self._layout, self._index)
