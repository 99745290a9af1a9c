"""Mock model APIs on loopback, whose tool calls a test chooses one at a time."""

import json
import queue
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count


class MockModel:
    """Answers each turn with the next item of `calls`: a tool's name and arguments, or None.

    None ends the conversation. The body of each turn's request is put in `requests`.
    """

    def __init__(self):
        self.calls = queue.Queue()
        self.requests = queue.Queue()
        self._call_numbers = count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.calls.put(None)
        self._server.shutdown()
        self._server.server_close()

    def is_turn(self, request):
        # A request without tools asks for a title or a summary.
        return bool(request.get("tools"))

    def answer_request(self, path, request):
        """Return the events of the response, or None if `path` is not the streaming endpoint."""
        if self.endpoint not in path:
            return None
        call = None
        if self.is_turn(request):
            self.requests.put(request)
            call = self.calls.get()
        return self.build_events(call, f"call_{next(self._call_numbers)}")


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        events = self.server.model.answer_request(self.path, request)
        if events is None:
            self.send_error(404)
            return
        # A test ends by killing the client, which may be waiting for this response.
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events:
                name_line = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name_line}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments):
        pass


class MessagesApi(MockModel):
    """Anthropic's Messages API."""

    endpoint = "/v1/messages?"

    def build_events(self, call, call_id):
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": "done"}
        if call:
            block = {"type": "tool_use", "id": call_id, "name": call[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{call_id}", "type": "message", "role": "assistant", "model": "mock"}
        stop_reason = "tool_use" if call else "end_turn"
        return [
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage},
            {"type": "message_stop"},
        ]

    def list_tool_results(self, request):
        contents = [message["content"] for message in request["messages"]]
        blocks = [block for content in contents if isinstance(content, list) for block in content]
        return [block for block in blocks if block["type"] == "tool_result"]


class ResponsesApi(MockModel):
    """OpenAI's Responses API. A string argument makes a freeform call, as for `apply_patch`."""

    endpoint = "/responses"

    def is_turn(self, request):
        return True

    def build_events(self, call, call_id):
        if call is None:
            content = [{"type": "output_text", "text": "done"}]
            item = {"type": "message", "role": "assistant", "content": content}
        else:
            name, arguments = call
            item = {"call_id": call_id, "name": name}
            if isinstance(arguments, str):
                item |= {"type": "custom_tool_call", "input": arguments}
            else:
                item |= {"type": "function_call", "arguments": json.dumps(arguments)}
        response = {"id": f"response_{call_id}"}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]

    def list_tool_results(self, request):
        return [item for item in request["input"] if item.get("type", "").endswith("call_output")]


class GeminiApi(MockModel):
    """Google's `streamGenerateContent`."""

    endpoint = ":streamGenerateContent"

    def build_events(self, call, call_id):
        part = {"text": "done"}
        if call:
            part = {"functionCall": {"id": call_id, "name": call[0], "args": call[1]}}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        return [{"candidates": [candidate]}]

    def list_tool_results(self, request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        return [part for part in parts if "functionResponse" in part]
