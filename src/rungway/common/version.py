"""The package's version. The service reads it here, because `rungway` itself imports the client."""

VERSION = "0.1.0"
