"""A model's chat format: its template, tokenizer and reply syntax, put together."""

import re
from datetime import date
from threading import Condition

from cachetools import LRUCache, cached
from numpy.typing import ArrayLike

from warmfront.chat.base import ChatFormat, Rendering, Reply, ReplyOptions
from warmfront.chat.constraint import TokenIndex
from warmfront.chat.layout import ChatLayout
from warmfront.chat.rendering import render
from warmfront.chat.reply import SampledReply, will_think
from warmfront.chat.sampling import Sampler
from warmfront.chat.template import Template
from warmfront.chat.vocabulary import TextEncoder, Vocabulary
from warmfront.engine.images import ImageReader
from warmfront.errors import InputError
from warmfront.models.model import Model
from warmfront.prompt.model import Prompt

_LAYOUTS_KEPT = 32
_Variables = tuple[tuple[str, str | int], ...]


def load_chat_format(
    model: Model, images: ImageReader | None = None, borrowed: TextEncoder | None = None
) -> ChatFormat:
    """Raises `InputError` if the model's template cannot hold a conversation, or be read."""
    return _TemplateFormat(model, images, borrowed)


class _TemplateFormat:
    def __init__(
        self, model: Model, images: ImageReader | None, borrowed: TextEncoder | None
    ) -> None:
        self._images, self.reads_images = images, images is not None
        self.prints_date = "strftime_now" in model.chat_template
        self._model = model
        self._words = set(re.findall(r"\w+", model.chat_template)) - model.template_tokens.keys()
        self.vocabulary = vocabulary = Vocabulary(model, borrowed)
        self._learnt = cached(LRUCache(_LAYOUTS_KEPT), condition=Condition())(self._learn)
        # Built by the first reply that needs a grammar, while any others wait.
        self._index = cached({}, condition=Condition())(lambda: TokenIndex(vocabulary))
        self._layout(ReplyOptions())

    def render(
        self, prompt: Prompt, options: ReplyOptions, *, day: date | None = None
    ) -> Rendering:
        layout = self._layout(options, day)
        return render(prompt, layout, self._images, thinking=will_think(layout, options))

    def reply(self, prompt: Prompt, options: ReplyOptions, ids: ArrayLike = ()) -> Reply:
        if max(dict(options.logit_bias), default=0) >= self.vocabulary.size:
            raise InputError(
                f"logit_bias: this model's token ids end at {self.vocabulary.size - 1}"
            )
        sampler = Sampler(options, self._model.sampling, ids)
        return SampledReply(prompt, options, self._layout(options), self._index, sampler)

    def _layout(self, options: ReplyOptions, day: date | None = None) -> ChatLayout:
        stated = {**dict(options.template_variables), "enable_thinking": options.thinking}
        variables = tuple(sorted(each for each in stated.items() if each[0] in self._words))
        return self._learnt((day or date.today()) if self.prints_date else date.min, variables)

    def _learn(self, day: date, stated: _Variables) -> ChatLayout:
        variables = {**dict(stated), **self._model.template_tokens, "strftime_now": day.strftime}
        template = Template(self._model.chat_template, variables)
        bos = self._model.template_tokens.get("bos_token", "")
        if self._model.adds_bos and not template.write("U").lstrip().startswith(bos):
            template = Template("{{ bos_token }}" + template.source, variables)
        return ChatLayout(template, self.vocabulary)
