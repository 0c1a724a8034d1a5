"""The accuracy part: how many extractions and tool calls each server gets right."""
