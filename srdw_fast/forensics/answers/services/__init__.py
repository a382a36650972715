"""Getting answers: from an OpenAI-style service, through a transcript, or from a sheet."""
