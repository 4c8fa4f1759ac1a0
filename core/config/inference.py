"""[inference]"""

from posteval.core.config.base import Section


class Inference(Section):
    model: str | None = None
