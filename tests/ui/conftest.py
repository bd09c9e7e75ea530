from tests.support.cluster import make_cluster  # noqa: F401
from tests.support.page import browser, page  # noqa: F401
