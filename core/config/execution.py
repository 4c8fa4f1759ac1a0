"""[execution]"""

from posteval.core.config.base import Section


class Execution(Section):
    workers: int = 2
