"""A phone-sized Chromium context with a virtual WebAuthn authenticator."""

from contextlib import nullcontext

_PHONE_VIEWPORT = {"width": 360, "height": 700}
_AUTHENTICATOR_OPTIONS = {
    "protocol": "ctap2",
    "transport": "internal",
    "hasResidentKey": True,
    "hasUserVerification": True,
    "isUserVerified": True,
}


class Device:
    """Fails the test on a script error or a violation of the content security policy."""

    def __init__(self, browser):
        self._context = browser.new_context(viewport=_PHONE_VIEWPORT, ignore_https_errors=True)
        self._violations = []
        self.page = self._context.new_page()
        self.page.set_default_timeout(30_000)
        self.page.on("pageerror", lambda error: self._violations.append(error))
        self.page.on("console", self._record_policy_violation)
        self._devtools = self._context.new_cdp_session(self.page)
        self._devtools.send("WebAuthn.enable")
        self._authenticator = self._devtools.send(
            "WebAuthn.addVirtualAuthenticator", {"options": _AUTHENTICATOR_OPTIONS}
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._context.close()
        assert self._violations == []

    def click_button(self, name, *, loads_page=True):
        """A live update can show the result first, so wait for the page that the button loads."""
        with self.page.expect_navigation() if loads_page else nullcontext():
            self.page.get_by_role("button", name=name, exact=True).click()

    def wait_for_text(self, text):
        self.page.get_by_text(text).first.wait_for()
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def enroll_passkey(self, url):
        """Register a passkey through the link `url`, and return the confirmation code."""
        self.page.goto(url)
        self.click_button("Create the passkey", loads_page=False)
        self.wait_for_text("Compare this code")
        return self.page.inner_text("#confirmation-code")

    def omit_user_verification(self):
        """Clear the flag UV in later assertions, which keep a valid signature."""
        self._devtools.send(
            "WebAuthn.setResponseOverrideBits", self._authenticator | {"isBadUV": True}
        )

    def _record_policy_violation(self, message):
        if "Security Policy" in message.text:
            self._violations.append(message.text)
