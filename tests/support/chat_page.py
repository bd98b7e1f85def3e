"""The page at /, as someone at a browser uses it."""

from contextlib import contextmanager

from playwright.sync_api import expect

KEY = "sesame"
# The browser resolves it to the loopback address. Unlike that address, it is not a secure context.
OTHER_HOST = "tokenline.test"

expect.set_options(timeout=30_000)


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_label("Message")
        self.key = page.get_by_label("API key")
        self.send = page.get_by_role("button", name="Send")
        self.stop = page.get_by_role("button", name="Stop")
        self.health = page.get_by_role("status")
        self.alert = page.get_by_role("alert")
        self.log = page.get_by_role("log")
        self.turns = page.locator(".turn")
        self.answer = page.locator(".answer").last
        self.ending = page.locator(".ending").last

    def enter_key(self, key=KEY):
        self.key.fill(key)
        self.key.press("Enter")

    def sign_in(self):
        self.enter_key()
        expect(self.health).to_have_text("Ready")

    def write(self, message, tokens=2000, beams=1):
        self.page.get_by_label("Most tokens").fill(str(tokens))
        self.page.get_by_label("Beams", exact=True).fill(str(beams))
        self.message.fill(message)

    def submit(self, message, **settings):
        self.write(message, **settings)
        self.message.press("Enter")

    def ask(self, message="Hello", **settings):
        """Gives the request's id."""
        with self.page.expect_response("**/v1/requests") as answered:
            self.submit(message, **settings)
        return answered.value.json().get("id")

    def wait_until_ended(self):
        expect(self.send).to_be_enabled()

    def converse(self, message="Hello", **settings):
        request_id = self.ask(message, **settings)
        self.wait_until_ended()
        return request_id

    def selection(self):
        return self.page.evaluate("getSelection().toString()")

    def scroll_top(self):
        return self.log.evaluate("log => log.scrollTop")

    def is_at_end(self):
        return self.log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight < 2")

    @contextmanager
    def submissions_held(self):
        """Holds the next submission until the context ends. Gives a function that waits for it."""
        held = []
        self.page.route("**/v1/requests", lambda route: held.append(route), times=1)

        def wait_until_sent():
            while not held:
                # Playwright calls the handler only while it is itself being called.
                self.page.evaluate("new Promise(requestAnimationFrame)")

        yield wait_until_sent
        wait_until_sent()
        held[0].continue_()

    @contextmanager
    def server_unreachable(self):
        """New calls to the API fail. The page's own files still load."""
        self.page.route("**/v1/**", lambda route: route.abort("connectionrefused"))
        yield
        self.page.unroute("**/v1/**")
