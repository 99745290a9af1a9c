"""Every limit of size, nesting, count, rate and time. `docs/limits.md` lists them for users."""

KIB = 1024
MIB = 1024 * KIB
MINUTE_MS = 60_000
DAY_MS = 24 * 60 * MINUTE_MS

# Envelopes. These are part of the protocol: every verifier must agree on them.
MAX_BODY_BYTES = 32 * KIB
MAX_ENVELOPE_BYTES = 64 * KIB
MAX_TOPIC_UNITS = 64
MAX_NESTING_DEPTH = 64
MAX_STAMP_CHARS = 32
STAMP_BITS = 12

# One envelope as it arrives, which may be indented or have every character escaped.
MAX_WIRE_BYTES = 512 * KIB
# A user-supplied file, such as a message body or an allow-list.
MAX_USER_FILE_BYTES = 16 * MIB
MAX_JSON_VALUES = 1_000_000  # part of the protocol: it decides whether an attestation is valid
MAX_TOML_CHARS = MIB  # tomllib can need 100 bytes of memory for each character
MAX_NAME_CHARS = 32
MAX_RECIPIENTS = 64

# Messages.
MAX_THREAD_MESSAGES = 10_000
MAX_COUNTED_UNREAD_MESSAGES = 100
MAX_QUERY_CHARS = 500
# With more lines than this left to index, a search stops at the timeout below.
MAX_LINES_INDEXED_BY_SEARCH = 25_000
DEFAULT_SEARCH_INDEXING_SECONDS = 0.3
MAX_PROFILE_NAME_CHARS = 64
MAX_PROFILE_SKILLS = 16
MAX_IDEMPOTENCY_KEY_CHARS = 128
MAX_IDEMPOTENCY_KEY_AGE_MS = 30 * DAY_MS

# Attachments. The first four are part of the protocol.
MAX_ATTACHMENTS = 16  # of one message
MAX_ATTACHMENT_BYTES = 100 * MIB
MAX_BLOB_BYTES = MAX_ATTACHMENT_BYTES + 2 * KIB  # allows for encryption
MAX_ATTACHMENT_NAME_BYTES = 255
BLOB_CHUNK_BYTES = 512 * KIB  # what a relay reads or writes at once
DEFAULT_KEY_QUOTA_BYTES = 1024 * MIB
DEFAULT_TOTAL_QUOTA_BYTES = 10 * 1024 * MIB
MIN_CHARGED_BLOB_BYTES = 128 * KIB  # so that a quota also bounds the number of blobs
MIN_UPLOAD_RETRY_MS = MINUTE_MS
MAX_BLOB_TRANSFERS = 16  # at once in a relay process, in each direction
MAX_MIRRORED_BLOB_WAIT_SECONDS = 15  # less than MAX_RESPONSE_SECONDS
MAX_ORPHAN_BLOB_AGE_MS = DAY_MS  # for a blob whose message has not arrived
BLOB_SWEEP_SECONDS = 60 * 60

# MCP. Clients time out a call after 60 s, and refuse a result of over 25,000 tokens.
MAX_MCP_WAIT_SECONDS = 50
MAX_MCP_REQUEST_BYTES = 32 * MIB
MAX_MCP_RESULT_BYTES = 16_000

# Membership.
DEFAULT_INVITE_LIFETIME_MS = DAY_MS
MAX_INVITE_USES = 10_000  # part of the protocol: it decides whether an invite is valid
DEFAULT_INVITED_KEY_LIFETIME_MS = DAY_MS
DEFAULT_AUTHORIZATION_LIFETIME_MS = 60_000
MAX_AUTHORIZATION_LIFETIME_MS = 5 * MINUTE_MS
MAX_ROTATIONS = 100  # Of one party, between two uses of its recovery code.
MAX_RECOVERY_ROOTS = 64
MIN_PASSPHRASE_CHARS = 8
# The memory cost fits in a command's memory budget. With these passes, the total work equals that
# of libsodium's "moderate" preset.
DEFAULT_ARGON2_BYTES = 96 * MIB
DEFAULT_ARGON2_PASSES = 8
MAX_ARGON2_WORK_BYTES = 16 * DEFAULT_ARGON2_BYTES * DEFAULT_ARGON2_PASSES

# Councils.
MAX_COUNCIL_MEMBERS = 2_000
MAX_COUNCIL_RULES = 64
MAX_CHARTER_NAME_CHARS = 64
MAX_TITLE_CHARS = 200
MAX_REASON_CHARS = 500
MAX_ACTION_NESTING_DEPTH = 48
MAX_RECORD_BYTES = MIB  # a charter, or an action
MAX_DOCUMENT_BYTES = 8 * MIB  # an encrypted action, or an attestation
MAX_DOCUMENT_PARTS = 600
MAX_BALLOT_AGE_MS = DAY_MS
DEFAULT_PROPOSAL_LIFETIME_MS = 7 * DAY_MS
MAX_PROPOSAL_LIFETIME_MS = 365 * DAY_MS
MAX_LATE_REFUSAL_MS = 30 * MINUTE_MS
MAX_COUNTED_BALLOTS = 400  # listed in a mint or a receipt; more would not fit in its body
MAX_SEAT_PASSKEYS = 16
MAX_CREDENTIAL_ID_BYTES = 1_023
MAX_ASSERTION_FIELD_BYTES = 2 * KIB
MAX_PASSKEY_PROMPT_MS = 10 * MINUTE_MS  # from building a passkey ballot to publishing it
MAX_SCENARIO_SIGNATURES = 20_000

# The gate.
MAX_TOOL_NAME_CHARS = 128
MAX_CAPABILITY_USES = 10_000
MAX_CHAIN_LINKS = 16
MAX_LIFTED_SUSPENSIONS = 200  # by one record or proposal
DEFAULT_TIMED_APPROVAL_MS = 1_800_000
MAX_TIMED_APPROVAL_MS = 86_400_000
MAX_TIMED_APPROVAL_USES = 100
MAX_REQUESTED_APPROVAL_WAIT_SECONDS = 3  # a team's console waits for the gate's proposal
MAX_TIMED_APPROVAL_SKEW_MS = 60_000  # a voter joins a proposal that lasts at most this much longer
MAX_PENDING_CALLS = 1_000  # the upper bound of `max_pending`
MAX_DENIAL_RECEIPTS_PER_MINUTE = 100  # for each caller
MAX_GATE_SECONDS = 24 * 60 * 60  # the upper bound of each duration in a gate's configuration
MAX_EXPIRED_CALL_AGE_MS = DAY_MS  # for this long, a repeated call reports that it expired
MAX_PREVIOUS_RUN_AGE_MS = 60 * MINUTE_MS  # for this long, a repeated call reports its last run
MAX_REPORTED_REFUSALS = 10  # the voters' reasons in one denial
MAX_GATE_REQUEST_BYTES = 4 * MIB
MAX_UPSTREAM_START_SECONDS = 120
MAX_UPSTREAM_PAGES = 100
MAX_UPSTREAM_MESSAGE_BYTES = 64 * MIB
MAX_UPSTREAM_RESTART_SECONDS = 30  # the longest delay between two attempts
MIN_REDACTED_SECRET_CHARS = 8  # a shorter value would also match ordinary text
MAX_INPUT_ROUNDS = 10  # for one request of a client that the gate asks itself
MAX_GATE_SESSIONS = 64  # for each caller
MAX_GATE_SESSION_IDLE_SECONDS = 60 * 60
MAX_GATE_OPEN_REQUESTS = 1_000  # for each session
MAX_GATE_SUBSCRIPTIONS = 1_000  # for each session or `subscriptions/listen` request
MAX_GATE_QUEUED_MESSAGES = 1_000  # for each stream that its client does not read
MAX_GATE_TASKS = 1_000  # for each server connection; the oldest is forgotten
# What `vera run` binds for one argument. A larger file or directory is reported as not bound.
MAX_BOUND_PATH_BYTES = 1024 * MIB
MAX_BOUND_PATH_ENTRIES = 50_000
MAX_BOUND_STDIN_BYTES = 16 * MIB
MAX_BOUND_STDIN_IDLE_SECONDS = 0.25
# The text that voters see, of one file and of all files together.
MAX_BOUND_TEXT_BYTES = 16 * KIB
MAX_BOUND_TEXT_TOTAL_BYTES = 64 * KIB

# Leases. The first three are part of the protocol.
MAX_LEASE_RESOURCE_CHARS = 256
MIN_LEASE_MS = 1_000
MAX_LEASE_MS = DAY_MS
DEFAULT_LEASE_MS = 15 * MINUTE_MS
MAX_LEASES = 1_000  # A snapshot lists them in one envelope.
MAX_LEASES_PER_KEY = 100
MAX_LEASE_REQUEST_BYTES = 4 * KIB
# It is below MAX_RESPONSE_SECONDS, so a request that has timed out cannot be granted afterwards.
LEASE_REQUEST_MS = 10_000
MAX_LEASE_CONFIRMATION_SECONDS = 5  # for a mirror to receive a grant
# How long the hook waits for a pull that is in progress, and for its first one.
MAX_LEASE_SYNC_SECONDS = 0.25
MAX_FIRST_LEASE_SYNC_SECONDS = 3

# Admission.
MAX_WAITING_APPLICATIONS = 200
MAX_STORED_APPLICATIONS = 2_000
MAX_APPLICATION_AGE_MS = DAY_MS
MAX_NOTE_CHARS = 500
MAX_STATEMENT_CHARS = 4_000
MAX_ADMISSION_REQUEST_BYTES = 64 * KIB

# Lines are verified, synced and indexed in batches of this size, which bounds memory.
MAX_BATCH_BYTES = 4 * MIB
MAX_BATCH_LINES = 10_000
MAX_LOCK_WAIT_SECONDS = 120
# A report lists up to this many errors and this many findings, and only counts the rest.
MAX_REPORTED_PROBLEMS = 1_000
MAX_QUARANTINE_ENTRIES = 500
MAX_QUARANTINE_EXCERPT_BYTES = 2 * KIB

# Relay.
MAX_CLOCK_SKEW_MS = 5 * MINUTE_MS
MAX_LIVE_REQUEST_BYTES = 128 * KIB
MAX_ARCHIVE_REQUEST_BYTES = 16 * MIB
MAX_ARCHIVE_REQUEST_ENVELOPES = 1_000
MAX_UPLOAD_SECONDS = 60
# The timeout for receiving a request's headers. It exceeds MAX_CONNECTION_AGE_SECONDS, so that
# clients close an idle connection first.
MAX_IDLE_CONNECTION_SECONDS = 45
# Request bodies in memory at once, over all connections.
MAX_CONCURRENT_UPLOAD_BYTES = 32 * MIB
MAX_PAGE_ENVELOPES = 1_000
MAX_PAGE_BYTES = 8 * MIB
MAX_FEED_WAIT_SECONDS = 60
MAX_WAITING_READERS = 10_000
MAX_DISCOVERY_PEERS = 1_000
DEFAULT_KEY_ENVELOPES_PER_SECOND = 200
DEFAULT_ADDRESS_ENVELOPES_PER_SECOND = 2_000
MAX_BURST_SECONDS = 30
MAX_DATABASE_WAIT_SECONDS = 10
MAX_RATE_BUCKETS = 100_000
MAX_SHARED_RATE_BUCKETS = 5_000  # the emptiest ones, which every process reads in each exchange
RATE_EXCHANGE_SECONDS = 0.25

# A team's console, and enrollment.
MAX_ENROLLMENT_MS = 10 * MINUTE_MS
MAX_ENROLLMENT_POLL_GAP_MS = MINUTE_MS  # then the member's command is taken to have exited
MAX_ENROLLMENTS_PER_MEMBER = 50
MAX_SIGN_IN_CHALLENGE_MS = 5 * MINUTE_MS
DEFAULT_SESSION_MS = 12 * 60 * MINUTE_MS
MAX_SESSION_MS = 30 * DAY_MS
MAX_SESSIONS_PER_PASSKEY = 16
MAX_PASSKEY_REQUEST_BYTES = 64 * KIB
MAX_ANONYMOUS_REQUESTS_PER_SECOND = 2  # from one address
MAX_SIGNED_IN_REQUESTS_PER_SECOND = 30  # with one passkey

# Call policy.
MAX_SHELL_CHARS = 256 * KIB  # of one shell line
MAX_SHELL_PARSED_CHARS = 2 * MIB  # in total, since nested scripts are parsed again
MAX_SHELL_LEXER_READS = 50_000  # of 256 bytes, in total; valid text is read about twice
MAX_SHELL_STEPS = 5_000  # the statements that are analyzed, counting each iteration of a loop
MAX_SHELL_WORDS = 100_000  # in all its commands, counting each again inside a wrapper
MAX_SHELL_FRAGMENTS = 200  # the parts of an invalid script that are analyzed separately
MAX_SHELL_DIRECTORIES = 8  # that a command can run in, after `cd` commands that may fail
MAX_SHELL_BRACE_WORDS = 1_000
MAX_SQL_CHARS = 100_000
MAX_PATH_CHARS = 4_096
MAX_LINK_DEPTH = 40  # as in Linux
DEFAULT_REPORTED_CALLS = 50
MAX_PATTERN_ENTRIES = 5_000  # the directory entries that are read for one call's patterns

# The record of calls.
MAX_ACTIVITY_STRING_CHARS = 1_000  # of one string in a call's arguments
MAX_ACTIVITY_ARGUMENT_CHARS = 4_000  # of all arguments of one call
MAX_ACTIVITY_NESTING_DEPTH = 8
MAX_ACTIVITY_BATCH_BYTES = 256 * KIB  # before compression; part of the protocol
MAX_ACTIVITY_SPOOL_BYTES = 64 * MIB  # beyond this, calls are recorded without their arguments
MIN_ACTIVITY_DELAY_SECONDS = 2  # before a batch is published; it doubles while calls continue
MAX_ACTIVITY_DELAY_SECONDS = 60
MAX_ACTIVITY_EXIT_SECONDS = 2  # how long an exiting process waits for its last batch
DEFAULT_ACTIVITY_PERIOD_MS = 7 * DAY_MS

# A coding agent's hook.
HOOK_REPLY_SECONDS = 20  # for the daemon to start and reply, apart from waiting for the council
MAX_HOOK_EVENT_BYTES = 64 * MIB
MAX_HOOK_EDIT_BYTES = 256 * KIB  # voters see the beginning and the digest of a larger edit
MAX_HOOK_RECORD_AGE_MS = 7 * DAY_MS  # for a call that awaits its outcome or its decision
MAX_HOOK_IDLE_SECONDS = 30 * 60
MAX_CLIENT_SETTINGS_BYTES = 64 * MIB  # Claude Code stores its history in a settings file
MAX_WAKE_WAIT_SECONDS = 8 * 60 * 60

# Notices and `vera voter`. Each retry doubles the delay.
MAX_NOTICE_TARGETS = 20
MIN_NOTICE_RETRY_SECONDS = 1
MAX_NOTICE_RETRY_SECONDS = 60
DEFAULT_VOTER_TIMEOUT_SECONDS = 300
MIN_VOTER_RETRY_SECONDS = 1
MAX_VOTER_RETRY_SECONDS = 300

# The service.
MAX_SERVICE_START_SECONDS = 60
MAX_SERVICE_STOP_SECONDS = 15  # a worker that has not exited by then is killed
MIN_SERVICE_RESTART_SECONDS = 0.25  # the delay doubles with each consecutive failure
MAX_SERVICE_RESTART_SECONDS = 30
MAX_SERVICE_LOG_BYTES = MIB  # one older file of this size is kept too

# Checkpoints and witnesses.
MAX_NOTE_SIGNATURES = 100
MAX_WITNESSES = 32
MAX_WITNESS_REQUEST_BYTES = 64 * KIB
MAX_WITNESS_RESPONSE_SECONDS = 10
# A relay renews its cosignatures every minute. MAX_WITNESS_AGE_MS is longer, to allow for outages
# and clock skew.
MAX_WITNESS_RENEWAL_SECONDS = 60
MAX_WITNESS_AGE_MS = 30 * MINUTE_MS
MAX_EVIDENCE_FILES = 100  # of each kind
MAX_AUDITED_RELAYS = 16

# What voters see of an action.
MAX_SUMMARY_LINE_CHARS = 160
MAX_DIFF_COMPARED_LINES = 400  # comparing is quadratic, so a larger change is one replacement
MAX_DIFF_EDITS = 50
MAX_HIGHLIGHTED_CHARS = 32 * KIB
MAX_HIGHLIGHT_SECONDS = 0.1  # of CPU time for one text
MAX_HISTORY_SCAN_DECISIONS = 1_000  # for one page of the console's history

# Client.
MAX_CONNECT_SECONDS = 5
MAX_RESPONSE_SECONDS = 20
# The deadline grows by one second for this many bytes received, so a slow link can finish a page.
MIN_RESPONSE_BYTES_PER_SECOND = 32 * KIB
MAX_SMALL_RESPONSE_BYTES = 2 * MIB
# The other relays of agent-commons/1 limit a page's envelope count, but not its bytes.
MAX_LEGACY_RESPONSE_BYTES = 80 * MIB
MAX_LEGACY_PAGES = 100
MAX_BUSY_RETRY_SECONDS = 15
# A connection, and the discovery document that was read on it, are reused for this long.
MAX_CONNECTION_AGE_SECONDS = 30
MAX_LONG_POLL_SECONDS = 25  # proxies commonly close an idle request after 30 or 60 s
DEFAULT_LEGACY_POLL_SECONDS = 2
MAX_QUOTED_CHARS = 200
# This limits how long a stolen read key is usable.
MAX_READ_KEY_LIFETIME_MS = 90 * DAY_MS
# Entering the passphrase replaces a read key that is older than this.
MIN_READ_KEY_RENEWAL_MS = DAY_MS

# Erasure.
MAX_DEFERRED_ERASURES = 256  # the newest records that wait for a permit, and likewise for a line
# Rewriting a PostgreSQL table blocks its readers, so a larger one waits in proportion to its size.
MAX_IMMEDIATE_REWRITE_BYTES = 64 * MIB
REWRITE_DELAY_BYTES_PER_SECOND = MIB
MIN_REWRITE_BYTES_PER_SECOND = 10 * MIB  # a slower rewrite is cancelled
MAX_REWRITE_WAIT_SECONDS = 1  # for a lock or an older snapshot; requests wait meanwhile
TABLE_REWRITE_POLL_SECONDS = 60
