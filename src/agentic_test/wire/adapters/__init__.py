"""One module for each HTTP library. Each turns that library's calls into ours."""
