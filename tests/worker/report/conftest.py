from tests.support.cluster import make_cluster  # noqa: F401
