"""The releases of cuDNN and of its frontend that this module stands for. Programs choose features by them."""

FRONTEND_VERSION = "1.23.0"
_BACKEND = (9, 19, 0)


def backend_version() -> int:
    major, minor, patch = _BACKEND
    return 10000 * major + 100 * minor + patch


def backend_version_string() -> str:
    return ".".join(map(str, _BACKEND))
