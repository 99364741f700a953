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


def redact_paths(text: str, urls: list[str]) -> str:
    """Mask the path of each web address, in which a private index may have its token.

    An installer also shows such a path without its host. That is masked for the addresses in
    `text`, and for `urls`. The name of a package's file stays.
    """
    import re
    from urllib.parse import quote, unquote

    address = r"(https?://[^/\s]+)(/[^\s?]*[^\s?'\"`),.:])"
    paths = {path.rstrip("/") for _, path in re.findall(address, " ".join([text, *urls]))}

    def mask(match: re.Match[str]) -> str:
        file = re.search(r"/[^/]+\.(whl|tar\.gz|zip)(?=$|[.#])", match[2])
        return f"{match[1]}/{_MASK}{file[0] if file else ''}"

    text = re.sub(address, mask, text)
    forms = {form for path in paths if path for form in (path, unquote(path), quote(path))}
    for form in sorted(forms, key=len, reverse=True):
        text = re.sub(rf"(?<![\w/.*]){re.escape(form)}(?![\w.-])", f"/{_MASK}", text)
    return text


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _secrets(url: str) -> set[str]:
    from urllib.parse import quote, unquote

    user, _, password = url.partition("://")[2].rpartition("@")[0].partition(":")
    secrets = {password or user, url.partition("?")[2]}
    forms = {form for each in secrets for form in (each, unquote(each), quote(each, safe=""))}
    return {form for form in forms if len(form) > 3}  # Shorter ones would match ordinary words.
