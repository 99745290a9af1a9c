"""Selecting the HTTP proxy for a URL from the environment."""

from urllib.parse import SplitResult, urlsplit
lazy from urllib.request import getproxies, proxy_bypass

from vera.errors import Unreachable
from vera.wire.url import is_loopback


def find_proxy(target: SplitResult) -> SplitResult | None:
    """Return the proxy for `target`, or None to connect directly. Raise if it is unsupported."""
    if is_loopback(target.hostname or ""):
        return None

    proxies = getproxies()
    setting = target.scheme if target.scheme in proxies else "all"
    if setting not in proxies or proxy_bypass(target.netloc):
        return None
    try:
        return _parse_proxy_url(proxies[setting])
    except ValueError as error:
        raise Unreachable(
            f"cannot reach {target.geturl()}: {setting.upper()}_PROXY {error}; nothing was sent",
            f"set {target.scheme.upper()}_PROXY to an http:// proxy, "
            f"or add {target.hostname} to NO_PROXY",
            kind="unsupported_proxy",
        ) from None


def _parse_proxy_url(url: str) -> SplitResult:
    """Parse `url`. An error includes only its scheme, because `url` may contain a password."""
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        # An unescaped `/`, `?` or `#` in the password makes the user name parse as the host.
        has_suffix = proxy.path.strip("/") or proxy.query or proxy.fragment
        is_valid = proxy.scheme and proxy.hostname and proxy.port != 0 and not has_suffix
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("is not of the form http://[USER:PASSWORD@]HOST[:PORT]")
    # `http.client` connects to a proxy only without TLS, which would expose the credentials.
    if proxy.scheme != "http":
        raise ValueError(f"has the unsupported scheme {proxy.scheme}://")
    return proxy
