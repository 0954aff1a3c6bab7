"""The frozen dataclasses that flow from gather through judge to show."""
