from omni_sm_serve.errors import StartupError


def doctor() -> None:
    """Check the packages, GPUs, settings and adapters here, and show the engine's command line. Starts nothing."""
    from omni_sm_serve.doctor.report import examine, render

    findings = list(examine())
    print(render(findings))
    if failed := [finding.subject for finding in findings if finding.level == "fail"]:
        raise StartupError(f"These checks failed: {', '.join(failed)}.")
