"""The routes under `/admission`. The relay stores and timestamps steps; an operator decides."""

from aiohttp import web

from vera.errors import Invalid
from vera.system.clock import get_time_ms
from vera.trust import admission_records
from vera.wire import authorization
from vera_relay.admission_steps import validate_step
from vera_relay.errors import RequestError
from vera_relay.http.authentication import Authenticator
from vera_relay.http.request_body import UploadLimiter, parse_json_object
from vera_relay.http.responses import build_json_response
from vera_relay.storage.applications import ApplicationStore, Step, StepFields

_QUEUE_FULL_RETRY_SECONDS = 600


class AdmissionRoutes:
    def __init__(
        self, applications: ApplicationStore, authenticator: Authenticator, uploads: UploadLimiter
    ) -> None:
        self._applications = applications
        self._authenticator = authenticator
        self._uploads = uploads

    async def post_request(self, request: web.BaseRequest) -> web.Response:
        return await self._save_applicant_step(request, Step.REQUEST)

    async def post_challenge(self, request: web.BaseRequest) -> web.Response:
        return await self._save_operator_step(request, Step.CHALLENGE)

    async def post_bind(self, request: web.BaseRequest) -> web.Response:
        return await self._save_applicant_step(request, Step.BIND)

    async def post_answers(self, request: web.BaseRequest) -> web.Response:
        return await self._save_applicant_step(request, Step.ANSWERS)

    async def post_interview(self, request: web.BaseRequest) -> web.Response:
        return await self._save_applicant_step(request, Step.INTERVIEW)

    async def post_verdict(self, request: web.BaseRequest) -> web.Response:
        return await self._save_operator_step(request, Step.VERDICT)

    async def get_challenge(self, request: web.BaseRequest) -> web.Response:
        return await self._get_step(request, Step.CHALLENGE, "no_challenge_yet")

    async def get_verdict(self, request: web.BaseRequest) -> web.Response:
        return await self._get_step(request, Step.VERDICT, "no_verdict_yet")

    async def get_bind(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_operator(request, authorization.READ_SCOPE)
        return await self._get_step(request, Step.BIND, "no_binding_yet")

    async def get_answers(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_operator(request, authorization.READ_SCOPE)
        return await self._get_step(request, Step.ANSWERS, "no_answers_yet")

    async def get_interview(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_operator(request, authorization.READ_SCOPE)
        return await self._get_step(request, Step.INTERVIEW, "no_interview_yet")

    async def list_requests(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_operator(request, authorization.READ_SCOPE)
        entries = [
            {
                **steps[Step.REQUEST],
                "challengedAt": steps.get(Step.CHALLENGE, {}).get("at"),
                "answeredAt": steps.get(Step.ANSWERS, {}).get("at"),
                "statement": steps.get(Step.INTERVIEW, {}).get("statement"),
                "bind": steps.get(Step.BIND),
                "verdict": steps.get(Step.VERDICT),
            }
            for steps in await self._applications.list_applications(get_time_ms())
        ]
        return build_json_response(
            {"ok": True, "requests": entries, "total": len(entries), "truncated": False}
        )

    async def _get_step(
        self, request: web.BaseRequest, step: Step, missing_reason: str
    ) -> web.Response:
        request_id = _validate_request_id(request.query.get("requestId"))
        steps = await self._applications.load_steps(request_id, get_time_ms())
        if step not in steps:
            body = {"ok": False, "reason": missing_reason, "known": bool(steps)}
            return build_json_response(body, 404)
        return build_json_response({"ok": True, **steps[step]})

    async def _save_applicant_step(self, request: web.BaseRequest, step: Step) -> web.Response:
        body = parse_json_object(await self._uploads.read_control_body(request))
        request_id = _validate_request_id(body.get("requestId"))
        if not admission_records.has_stamp(body):
            detail = "the proof of work is invalid; this is not a rate limit"
            raise RequestError(429, "bad_pow", detail)
        return await self._save_step(request_id, step, body)

    async def _save_operator_step(self, request: web.BaseRequest, step: Step) -> web.Response:
        raw_body = await self._uploads.read_control_body(request)
        scope = authorization.build_write_scope(f"/admission/{step}", raw_body)
        self._authenticator.authorize_operator(request, scope)
        body = parse_json_object(raw_body)
        request_id = _validate_request_id(body.get("requestId"))
        return await self._save_step(request_id, step, body)

    async def _save_step(self, request_id: str, step: Step, body: StepFields) -> web.Response:
        now = get_time_ms()
        old_steps = await self._applications.load_steps(request_id, now)
        fields = {"requestId": request_id, "at": now, **validate_step(step, body, old_steps, now)}
        if step is Step.REQUEST and not await self._applications.ensure_capacity(now):
            detail = "too many applicants are waiting"
            raise RequestError(
                503, "queue_full", detail, retry_after_seconds=_QUEUE_FULL_RETRY_SECONDS
            )
        new_steps = old_steps | {step.value: fields}
        try:
            is_saved = await self._applications.save_steps(new_steps, expected_steps=old_steps)
        except Invalid as error:
            raise RequestError(400, "bad_json", error.message) from None
        if not is_saved:
            detail = "a concurrent request changed this application"
            raise RequestError(503, "busy", detail, retry_after_seconds=1)
        return build_json_response({"ok": True, "requestId": request_id}, 201)


async def reject_permit_request(request: web.BaseRequest) -> web.Response:
    raise RequestError(501, "permits_are_not_a_relay_object", "permits are envelopes in the log")


def _validate_request_id(value: object) -> str:
    if not admission_records.is_request_id(value):
        detail = "`requestId` must be 16 to 64 base64url characters"
        raise RequestError(400, "bad_request_id", detail)
    return value
