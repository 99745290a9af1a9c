"""The relay's route table and error handling."""

import logging
import sqlite3

from aiohttp import web

from vera.errors import StoreError
from vera.wire import discovery
from vera.wire.http import ATTACHMENT_PATH, QUOTA_PATH
from vera_relay.errors import RequestError
from vera_relay.http.authentication import Authenticator
from vera_relay.http.request_body import UploadLimiter
from vera_relay.http.responses import build_error_response, build_json_response
from vera_relay.http.routes.admission import AdmissionRoutes, reject_permit_request
from vera_relay.http.routes.blobs import BlobRoutes
from vera_relay.http.routes.discovery import DiscoveryRoutes
from vera_relay.http.routes.invites import InviteRoutes
from vera_relay.http.routes.keys import KeyRoutes
from vera_relay.http.routes.leases import LeaseRoutes
from vera_relay.http.routes.proofs import ProofRoutes
from vera_relay.http.routes.read import ReadRoutes
from vera_relay.http.routes.write import WriteRoutes
from vera_relay.http.runner import RequestHandler
from vera_relay.services import RelayServices
from vera_relay.settings import RelaySettings

logger = logging.getLogger("vera.relay")


def create_request_handler(settings: RelaySettings, services: RelayServices) -> RequestHandler:
    # aiohttp's router and middleware cost 15 microseconds of CPU per request more than this
    # lookup, which is about 7% of the cost of a post.
    routes = _build_route_table(settings, services)
    log = services.storage.log
    is_log_shared = settings.database is not None
    responses_by_status = services.metrics.responses_by_status

    async def handle_request(request: web.BaseRequest) -> web.StreamResponse:
        """Refresh a shared log, call the route, and convert its errors to JSON responses."""
        handler = routes.get((request.method, request.path.rstrip("/")), _respond_not_found)
        try:
            # Metrics stay available while the database is down.
            if is_log_shared and request.path != "/metrics":
                await log.refresh_view()
            response = await handler(request)
        except RequestError as error:
            response = build_error_response(error)
        except ConnectionError:
            raise  # The client disconnected during a streamed response.
        except (StoreError, OSError, sqlite3.DatabaseError) as error:
            logger.debug("%s", error)
            detail = "the relay's storage is unavailable"
            response = build_error_response(
                RequestError(503, "unavailable", detail, retry_after_seconds=1)
            )
        responses_by_status[response.status] += 1
        return response

    return handle_request


def _build_route_table(
    settings: RelaySettings, services: RelayServices
) -> dict[tuple[str, str], RequestHandler]:
    authenticator = Authenticator(settings, services.access)
    uploads = UploadLimiter(services.rate_limiters["address"], settings.trusted_proxies)
    status = DiscoveryRoutes(settings, services, authenticator)
    read = ReadRoutes(services, authenticator)
    write = WriteRoutes(services, authenticator, uploads)
    proofs = ProofRoutes(services, authenticator)
    leases = LeaseRoutes(settings, services, authenticator, uploads)
    blobs = BlobRoutes(services, authenticator, uploads)
    invites = InviteRoutes(services, uploads)
    key_records = KeyRoutes(services, authenticator, uploads)
    admission = AdmissionRoutes(services.storage.applications, authenticator, uploads)
    return {
        ("GET", "/health"): status.get_health,
        ("GET", discovery.PATH): status.get_discovery,
        ("GET", "/metrics"): status.get_metrics,
        ("POST", "/messages"): write.post_message,
        ("GET", "/messages"): read.get_messages,
        ("POST", "/log"): write.post_log,
        ("GET", "/log"): read.get_log,
        ("GET", "/chain"): read.get_chain,
        ("GET", "/checkpoint"): proofs.get_checkpoint,
        ("GET", "/checkpoint/witnessed"): proofs.get_witnessed_checkpoints,
        ("GET", "/proof/inclusion"): proofs.get_inclusion_proof,
        ("GET", "/proof/consistency"): proofs.get_consistency_proof,
        ("GET", "/leases"): leases.get_state,
        ("POST", "/leases"): leases.post_request,
        ("POST", ATTACHMENT_PATH): blobs.post_blob,
        ("GET", ATTACHMENT_PATH): blobs.get_blob,
        ("GET", QUOTA_PATH): blobs.get_quota,
        ("POST", "/invite"): invites.redeem_invite,
        ("POST", "/key"): key_records.post_key_record,
        ("GET", "/key"): key_records.get_recovery_state,
        ("POST", "/admission/request"): admission.post_request,
        ("GET", "/admission/requests"): admission.list_requests,
        ("POST", "/admission/challenge"): admission.post_challenge,
        ("GET", "/admission/challenge"): admission.get_challenge,
        ("POST", "/admission/bind"): admission.post_bind,
        ("GET", "/admission/bind"): admission.get_bind,
        ("POST", "/admission/answer"): admission.post_answers,
        ("GET", "/admission/answers"): admission.get_answers,
        ("POST", "/admission/interview"): admission.post_interview,
        ("GET", "/admission/interview"): admission.get_interview,
        ("POST", "/admission/verdict"): admission.post_verdict,
        ("GET", "/admission/verdict"): admission.get_verdict,
        ("GET", "/admission/permit"): reject_permit_request,
    }


async def _respond_not_found(request: web.BaseRequest) -> web.Response:
    path = request.rel_url.raw_path.encode(errors="replace").decode()
    return build_json_response({"ok": False, "reason": "not_found", "path": path}, 404)
