"""The size limits on what users send. docs/reference/spec.md lists them."""

KIB = 1024
MIB = 1024 * KIB

SPEC_BYTES = 128 * KIB
SPEC_DEPTH = 20
SPEC_VALUES = 20_000  # counted with every alias expanded
PARAMETERS = 256
STEPS = 1_000_000_000
TOKENS = 1000
RANKS = 1024
SCALE_UP_SECONDS = 30  # with less of a job left, more ranks would not repay their start
MICROBATCHES = 1024
PACK = 1024
POPULATION = 1000
SNAPSHOTS = 1000  # in one league, because all their ratings are fitted after each job
GAMES = 10**9  # of one step against one opponent
CHOICES = 1000
REPEATS = 100
FINALS = 100
EXTENSIONS = 100
CODE_VERSIONS = 100
TAGS = 32
TAG_LENGTH = 64
NOTE_LENGTH = 10_000
TRY_FIRST = 1000
WARM_STARTS = 10
OBJECTIVES = 4
CONSTRAINTS = 16
APPLIED_VALUES = 256  # of one parameter
RULES = 32
RULE_LENGTH = 200

CODE_BYTES = 100 * MIB  # of the files, unpacked
CODE_FILES = 10_000
ARCHIVE_BYTES = CODE_BYTES + 2 * KIB * CODE_FILES  # leaves room for tar's headers

METRICS_PER_TRIAL = 100
METRIC_NAME_LENGTH = 128
PATTERN_LENGTH = 500
PATTERN_SECONDS = 2  # of CPU time, for all patterns on one line
NOTES_BYTES = 64 * KIB  # of one trial, as JSON
PACKAGES = 100
OUTPUT_PATTERNS = 100
WARNING_LENGTH = 600
OUTPUT_BYTES = 2 * MIB  # the newest output kept for one trial
ERROR_LENGTH = 16 * KIB

LARGE_CHECKPOINT = 32 * MIB  # From this size on, it is written in the background.

SYNC_BYTES = 32 * MIB
PAGE_ITEMS = 1000
PAGE_STEPS = 50_000
