"""[retention]"""

from posteval.core.config.base import Section


class Retention(Section):
    corpus: str
