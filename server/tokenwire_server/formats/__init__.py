"""All that is known of how models write tool calls and reasoning, behind `base.Format`."""
