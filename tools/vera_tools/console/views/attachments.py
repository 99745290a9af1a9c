"""The view that downloads an attachment. Its content is never rendered."""

import re

from vera import Node
from vera_tools.console.responses import FileDownload, Form, Response

# Only letters, digits and these separators reach the browser, which chooses the directory.
_UNSAFE_NAME_PATTERN = re.compile(r"[^\w.-]")


def download_attachment(node: Node, form: Form) -> Response:
    _, attachment, file = node.attachments.open_file(
        form.get_required("digest"), message_id=form.get_required("id")
    )
    file_name = _UNSAFE_NAME_PATTERN.sub("_", attachment.untrusted_name).strip(".")
    return FileDownload(file_name or attachment.digest, file)
