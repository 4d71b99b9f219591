"""What does the work. Importing it switches off the telemetry of the libraries below it."""

import os

# Both libraries read these once, when they are imported; child processes inherit them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
