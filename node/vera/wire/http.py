"""The paths, header names and media types that the client and the relay share."""

NDJSON = "application/x-ndjson"
OCTET_STREAM = "application/octet-stream"

ATTACHMENT_PATH = "/attachment"
QUOTA_PATH = "/attachment/quota"

SIZE_HEADER = "Vera-Log-Size"
CHECKPOINT_HEADER = "Vera-Checkpoint"
PROOF_HEADER = "Vera-Proof"
FRONTIER_HEADER = "Vera-Frontier"
