"""[audit]"""

from posteval.core.config.base import Section


class Audit(Section):
    archetypes: str | None = None
