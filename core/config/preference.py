"""[preference]"""

from posteval.core.config.base import Section


class Preference(Section):
    pairs: str
