"""The console's web server: its routes, and the conversion of a view's result to HTTP."""

import asyncio
import secrets
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from vera import AsyncNode, InputError, Node, StoreError, VeraError, limits
from vera.sync.relay_registry import Relay
from vera_relay.http.request_body import defer_continue_response
from vera_relay.http.runner import listen_on_port
from vera_tools.console.localhost import listen_on_localhost
from vera_tools.console.monitor import Monitor
from vera_tools.console.rendering import create_environment
from vera_tools.console.responses import (
    NOTICES,
    Download,
    FileDownload,
    Form,
    JsonResult,
    Page,
    Redirect,
    Response,
    View,
)
from vera_tools.console.routes import render_standalone_page
from vera_tools.console.security import add_security_headers, create_access_middleware
from vera_tools.console.viewer import Viewer
from vera_tools.console.views import (
    activity,
    allow_list,
    attachments,
    controls,
    decisions,
    health,
    history,
    leases,
    members,
    messages,
    passkeys,
    removal,
    verification,
)
from vera_tools.console.web_io import (
    STATIC_CONTENT_TYPES,
    accepts_json,
    build_file_response,
    build_json_error,
    read_form,
    serve_static_file,
)
from vera_tools.notifications import Notifier
from vera_tools.search_indexing import maintain_search_index

# Each path is relative to `/{secret}/`.
_VIEW_ROUTES: list[tuple[str, str, View]] = [
    ("GET", "", decisions.list_decisions),
    ("GET", "decision", decisions.show_decision),
    ("POST", "vote", passkeys.cast_owner_vote),
    ("POST", "vote-options", passkeys.prepare_ballot),
    ("POST", "attestation", decisions.download_attestation),
    ("POST", "trail", decisions.download_trail),
    ("POST", "verify", verification.verify_file),
    ("POST", "approve-similar", controls.approve_similar_calls),
    ("POST", "revoke-approval", controls.revoke_approval),
    ("POST", "suspend", controls.suspend_calls),
    ("POST", "resume-options", controls.prepare_resumption),
    ("POST", "resume", controls.resume_calls),
    ("GET", "history", history.list_history),
    ("GET", "activity", activity.list_activity),
    ("GET", "messages", messages.list_messages),
    ("GET", "thread", messages.show_thread),
    ("GET", "message", messages.show_message),
    ("GET", "attachment", attachments.download_attachment),
    ("POST", "dismiss", messages.dismiss_sender),
    ("POST", "post", messages.post_message),
    ("POST", "retract", messages.retract_message),
    ("GET", "erase", messages.confirm_erasure),
    ("POST", "erase", messages.erase_message),
    ("POST", "mark-read", messages.mark_all_read),
    ("POST", "allow", allow_list.add_entry),
    ("POST", "remove-allowed", allow_list.remove_entry),
    ("GET", "members", members.list_members),
    ("POST", "name", members.name_member),
    ("POST", "invite", members.create_invite),
    ("POST", "change", members.change_membership),
    ("POST", "remove-person", removal.remove_person),
    ("GET", "applicants", members.list_applicants),
    ("POST", "examine", members.examine_applicants),
    ("GET", "leases", leases.list_leases),
    ("POST", "release-lease", leases.release_lease),
    ("GET", "health", health.show_health),
    ("POST", "sync", health.sync_relays),
]
# These serve constant files, which lead from a notice's link to its card.
_PUBLIC_PATHS = ("/decision", "/open_card.js")
_HOST = "127.0.0.1"
_SECRET_BYTES = 24
_LONG_POLL_TIMEOUT_SECONDS = 25


class Console:
    def __init__(self, node: AsyncNode, monitor: Monitor) -> None:
        self.secret = secrets.token_urlsafe(_SECRET_BYTES)
        self._node = node
        self._monitor = monitor
        self._environment = create_environment(node.blocking)
        self._owner = Viewer(node.key)

    def create_application(self) -> web.Application:
        application = web.Application(
            middlewares=[create_access_middleware(self.secret, _PUBLIC_PATHS)],
            client_max_size=limits.MAX_USER_FILE_BYTES,
        )
        application.on_response_prepare.append(add_security_headers)
        # The default handler would answer `Expect` before the access check.
        add_route = partial(application.router.add_route, expect_handler=defer_continue_response)
        add_route("GET", "/decision", _serve_card_opener)
        add_route("GET", "/open_card.js", partial(serve_static_file, "open_card.js"))
        add_route("GET", "/{secret}", self._redirect_to_index)
        add_route("GET", "/{secret}/news", self._poll_for_change)
        for file_name in STATIC_CONTENT_TYPES:
            add_route("GET", "/{secret}/" + file_name, partial(serve_static_file, file_name))
        for method, path, view in _VIEW_ROUTES:
            add_route(method, "/{secret}/" + path, partial(self.handle_view, view, self._owner))
        add_route(
            "*", "/{secret}/{path:.*}", partial(self.handle_view, show_not_found, self._owner)
        )
        return application

    async def _redirect_to_index(self, request: web.Request) -> web.Response:
        """Add the trailing slash, which the relative links in every page depend on."""
        return web.Response(status=303, headers={"Location": f"{self.secret}/"})

    async def _poll_for_change(self, request: web.Request) -> web.Response:
        """Respond once the revision differs from `after`. The field `beat` is the revision."""
        monitor = self._monitor
        if request.query.get("after") == str(monitor.revision):
            await monitor.wait_for_change(monitor.revision, _LONG_POLL_TIMEOUT_SECONDS)
        return web.json_response({"beat": monitor.revision, "waiting": monitor.waiting_digests})

    async def handle_view(self, view: View, viewer: Viewer, request: web.Request) -> web.Response:
        if depth := request.match_info.get("path", "").count("/"):
            # There is no such page, and an error page's relative links would not work there.
            return web.Response(status=303, headers={"Location": "../" * depth + "not-found"})
        run_view = (
            self._run_script_view if accepts_json(request) else partial(self._run_view, viewer)
        )
        if request.method == "GET":
            return await self._node.run(run_view, view, Form(request.query))
        max_bytes = limits.MAX_USER_FILE_BYTES
        subject = "an attestation or a trail"
        if view is messages.post_message:
            max_bytes = limits.MAX_ATTACHMENT_BYTES
            subject = "the attachments of one form"
            request = request.clone(
                client_max_size=max_bytes + limits.MIB
            )  # With the other fields.
        try:
            form = await read_form(request)
        except web.HTTPRequestEntityTooLarge:
            if not viewer.owns_node:
                raise
            error = InputError(
                f"the file is larger than {max_bytes // limits.MIB} MiB, "
                f"which is the limit for {subject}"
            )
            return self._render_error(error, Form({}), viewer)
        response = await self._node.run(run_view, view, form)
        self._monitor.increment_revision()
        return response

    def _run_script_view(self, view: View, form: Form) -> web.Response:
        """Call `view` for a page's script, which displays an error beside the form."""
        try:
            result = view(self._node.blocking, form)
        except VeraError as error:
            return build_json_error(error)
        except (OSError, sqlite3.DatabaseError) as error:
            return build_json_error(StoreError(str(error)))
        match result:
            case JsonResult():
                return web.json_response(result.value)
            case Redirect():
                return web.json_response({"location": result.location})
            case _:
                return build_json_error(InputError("this path has no JSON response"), 406)

    def _run_view(self, viewer: Viewer, view: View, form: Form) -> web.Response:
        """Call `view` and render its result. This blocks, so it runs on a worker thread."""
        node = self._node.blocking
        try:
            result = view(node, form)
            waiting_count = len(viewer.list_waiting_decisions(node))
            relays = [self._monitor.add_sync_error(relay) for relay in node.relays.list_relays()]
            is_log_damaged = node.is_log_damaged()
        except VeraError as error:
            return self._render_error(error, form, viewer)
        except (OSError, sqlite3.DatabaseError) as error:
            return self._render_error(StoreError(str(error)), form, viewer)

        match result:
            case Redirect():
                return web.Response(status=303, headers={"Location": result.location})
            case Download():
                headers = {"Content-Disposition": f'attachment; filename="{result.file_name}"'}
                return web.Response(
                    body=result.content, content_type="application/json", headers=headers
                )
            case FileDownload():
                return build_file_response(result)
            case JsonResult():
                return web.json_response(result.value)
            case Page():
                return self._render_page(
                    result, form, viewer, waiting_count, relays, is_log_damaged
                )

    def _render_error(self, error: VeraError, form: Form, viewer: Viewer) -> web.Response:
        """Render `error` without reading the node's files, which may have caused the error."""
        status = 400 if isinstance(error, InputError) else 409
        page = _build_error_page(error, form, status)
        waiting_count = len(self._monitor.waiting_digests) if viewer.owns_node else 0
        return self._render_page(
            page, form, viewer, waiting_count, relays=None, is_log_damaged=False
        )

    def _render_page(
        self,
        page: Page,
        form: Form,
        viewer: Viewer,
        waiting_count: int,
        relays: list[Relay] | None,
        is_log_damaged: bool,
    ) -> web.Response:
        notice_name = form.get_optional("notice") or ""
        html = self._environment.get_template(f"{page.template}.html").render(
            {"viewer": viewer, **page.values},
            own_key=self._node.key,
            waiting_count=waiting_count,
            failing_relays=[relay for relay in relays or [] if relay.last_error],
            has_no_relay=relays == [],
            is_log_damaged=is_log_damaged,
            monitor=self._monitor,
            notice=NOTICES.get(notice_name),
            is_notice_warning=notice_name in ("queued", "not_uploaded"),
            auto_refresh=page.auto_refresh,
        )
        return web.Response(text=html, status=page.status, content_type="text/html")


@asynccontextmanager
async def serve_console(
    node: AsyncNode, port: int, notifier: Notifier, *, uses_passkey: bool = False
) -> AsyncIterator[str]:
    """Serve the console on the loopback interface, and yield its secret URL. Closes `node`.

    With `uses_passkey` the URL's host is `localhost`, because an RP ID cannot be an IP address.
    """
    monitor = Monitor(node)
    console = Console(node, monitor)
    if uses_passkey:
        listener = listen_on_localhost(console.create_application, port)
    else:
        listener = listen_on_port(console.create_application(), _HOST, port)
    async with node, listener as base_url, notifier.run_in_background(node, base_url):
        background_tasks = [
            asyncio.create_task(monitor.follow_relays()),
            asyncio.create_task(maintain_search_index(node, may_create=True)),
        ]
        try:
            yield f"{base_url}/{console.secret}/"
        finally:
            for task in background_tasks:
                task.cancel()
            await monitor.stop_monitoring()


async def _serve_card_opener(request: web.Request) -> web.Response:
    return render_standalone_page("open_card", 403)


def show_not_found(node: Node, form: Form) -> Response:
    return _build_error_page(InputError("there is no such page"), form, 404)


def _build_error_page(error: VeraError, form: Form, status: int) -> Page:
    submitted_text = form.get_optional("text") or form.get_optional("reason")
    return Page("error", {"error": error, "submitted_text": submitted_text}, status)
