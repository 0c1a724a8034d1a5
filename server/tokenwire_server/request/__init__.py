"""From a request message to a validated plan."""
