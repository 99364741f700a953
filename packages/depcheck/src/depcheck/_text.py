"""Make text safe to show: mask credentials, and escape terminal control characters."""

_MASK = "****"


def redact(text: str, url: str | None = None) -> str:
    """Mask the credentials in every URL. Also mask those of `url` anywhere else in the text."""
    if url:
        for secret in sorted(_secrets(url), key=len, reverse=True):
            text = text.replace(secret, _MASK)
    if "://" not in text:
        return text
    import re

    # A password may contain a slash. But in host/repo@v1 or host:22/repo@v1, "@" starts a git
    # revision, so leave those alone.
    text = re.sub(r"(?<=://)(?!git@)(?:[^/\s]*|[^/\s:]+:(?!\d+/)\S*)@", f"{_MASK}@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s'\")]+", rf"\1{_MASK}", text)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _secrets(url: str) -> set[str]:
    from urllib.parse import quote, unquote

    user, _, password = url.partition("://")[2].rpartition("@")[0].partition(":")
    secrets = {password or user, url.partition("?")[2]}
    forms = {form for each in secrets for form in (each, unquote(each), quote(each, safe=""))}
    return {form for form in forms if len(form) > 3}  # Shorter ones would match ordinary words.
