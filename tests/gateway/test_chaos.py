from benchmarks import chaos


def test_under_faults_every_turn_is_right_or_a_typed_error_and_nothing_leaks():
    report = chaos.run(400)
    assert report.sound, report
    assert report.failovers > 20 and report.endings["left"]
