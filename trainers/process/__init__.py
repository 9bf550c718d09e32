"""The process that trials run in: its variables, folders, output, clean-up and metering."""
