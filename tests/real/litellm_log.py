"""A LiteLLM callback, run inside the proxy, that appends each StandardLoggingPayload to a JSON Lines file."""

import json
import os

from litellm.integrations.custom_logger import CustomLogger


class FileLogger(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        with open(os.environ["PAYLOAD_LOG"], "a", encoding="utf-8") as log:
            log.write(json.dumps(kwargs["standard_logging_object"], default=str) + "\n")

    async_log_failure_event = async_log_success_event


logger = FileLogger()
