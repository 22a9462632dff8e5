# No logger. metrics.json still holds every epoch.
{}
