import datetime

import numpy as np
import pytest

import jaxdelay as jd

# Eight samples that cross midnight, on a date whose day and month could be swapped.
TS = np.arange(8) * 0.25
INSTANTS = [datetime.datetime(2024, 3, 4, 23, 59, 59) + datetime.timedelta(seconds=t) for t in TS]


@pytest.fixture
def times(tmp_path):
    def times(name, stamps, **options):
        rows = [f"{stamp};{k % 3};{k % 2}\n" for k, stamp in enumerate(stamps)]
        (tmp_path / "log.csv").write_text(f"{name};x;u\n" + "".join(rows), "utf-8")
        return jd.read_log(tmp_path / "log.csv", states="x", inputs="u", **options).ts

    return times


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("t", 1),
        ("Times", 1),
        ("Time (sec)", 1),
        ("time_ms", 1e-3),
        ("Time [ms]", 1e-3),
        ("t/ms", 1e-3),
        ("timeMs", 1e-3),
        ("millis", 1e-3),
        ("millis()", 1e-3),
        ("Zeit in µs", 1e-6),
        ("Elapsed (min)", 60),
        ("Duration [h]", 3600),
    ],
)
def test_the_unit_in_the_header_gives_seconds(times, name, seconds):
    np.testing.assert_allclose(times(name, [20, 40, 70]), np.array([20, 40, 70]) * seconds, rtol=1e-15)


def test_the_unit_may_stand_in_a_row_of_its_own(tmp_path):
    (tmp_path / "log.csv").write_text("Time;x;u\nms;V;A\n20;1;1\n40;2;2\n")
    assert jd.read_log(tmp_path / "log.csv", states="x", inputs="u").ts.tolist() == [0.02, 0.04]


def test_jitter_repeats_and_gaps_are_left_alone(times):
    assert times("t", [5, 5.11, 5.11, 5.19, 9]).tolist() == [5, 5.11, 5.11, 5.19, 9]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S.%f",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S,%f",
        "%Y-%m-%d %H:%M:%S.%f UTC",
        "%Y/%m/%d %H:%M:%S.%f",
        "%d/%m/%Y %H:%M:%S.%f",
        "%m/%d/%Y %I:%M:%S.%f %p",
        "%d.%m.%y %H:%M:%S,%f",
        "%y-%m-%d %H:%M:%S.%f",
        "%d-%b-%Y %H:%M:%S.%f",
        "%a %b %d, %Y %H:%M:%S.%f",
        "%a %b %d %H:%M:%S.%f %Y",
        "%Y%m%dT%H%M%S.%f",
        "%Y%m%d%H%M%S.%f",
        "%d days %H:%M:%S.%f",
        "%d %B %Y_%H:%M:%S.%f CET",
        "%H:%M:%S.%f",
        "%H:%M:%S.%fZ",
        "%I:%M:%S.%f %p",
        "%M:%S.%f",
    ],
)
def test_dates_and_clocks_count_on_over_midnight(times, spelling, order):
    np.testing.assert_array_equal(times("When", [f"{t:{spelling}}" for t in INSTANTS[::order]]), TS)


def test_a_fraction_may_come_and_go(times):
    np.testing.assert_array_equal(times("When", INSTANTS), TS)


@pytest.mark.parametrize("form", ["2024-03-31T{}+0{}:00", "31.03.2024 {} GMT+0{}00"])
def test_a_change_of_zone_is_no_jump(times, form):
    assert times("When", [form.format("01:59:59", 1), form.format("03:00:00", 2)]).tolist() == [0, 1]


def test_an_elapsed_time_may_pass_a_day(times):
    assert times("Time", ["0:00:00", "13:00:00", "26:00:00"]).tolist() == [0, 13 * 3600, 26 * 3600]


def test_a_column_of_dates_goes_with_a_column_of_clock_times(times):
    stamps = ["12/03/2024;23:59:58", "12/03/2024;23:59:59", "13/03/2024;00:00:00", "15/03/2024;00:00:00"]
    assert times("Date;Time", stamps).tolist() == [0, 1, 2, 2 + 2 * 86400]


def test_the_finest_of_several_clocks_is_taken(times):
    stamps = [f"{t:%H:%M:%S};{250 * k}" for k, t in enumerate(INSTANTS)]
    np.testing.assert_array_equal(times("Time;elapsed_ms", stamps), TS)


def test_a_rising_temperature_is_not_the_time(times):
    assert times("T;time", ["20;0", "21;0", "22;1", "23;1"]).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("stamps", "step"),
    [
        (["1700000000.000000001", "1700000000.000000003", "1700000000.000000005"], 2e-9),
        (["1700000000,001", "1700000000,002", "1700000000,003"], 1e-3),
        ([1700000000001, 1700000000021, 1700000000041], 0.02),
        ([1700000000000000001, "", 1700000000000000002, 1700000000000000003], 1e-9),
        (
            [
                "2024-03-04 10:00:00.000000001",
                "2024-03-04 10:00:00.000000002",
                "2024-03-04 10:00:00.000000003",
            ],
            1e-9,
        ),
    ],
)
def test_epoch_stamps_keep_every_digit(times, stamps, step):
    assert times("stamp", stamps).tolist() == [0, step, 2 * step]


def test_serial_dates_count_days(times):
    np.testing.assert_allclose(times("Date", 45355 + np.arange(4) / 144), [0, 600, 1200, 1800])
    assert times("Time", [45355.001, 45355.002]).tolist() == [45355.001, 45355.002]


@pytest.mark.parametrize(
    ("stamps", "message", "unit", "expected"),
    [
        (["00:58", "00:59", "01:00"], "'00:58'.*time_unit", "s", [0, 1, 2]),
        (["23:59", "00:00", "00:01"], "'23:59'.*time_unit", "min", [0, 60, 120]),
        (45355 + np.arange(3) / 1440, "'45355.0'.*time_unit", "d", [0, 60, 120]),
    ],
)
def test_an_ambiguous_clock_asks_for_its_unit(times, stamps, message, unit, expected):
    with pytest.raises(jd.JaxdelayError, match=message):
        times("Time", stamps)
    np.testing.assert_allclose(times("Time", stamps, time_unit=unit), expected)


def test_dates_that_work_either_way_round_are_refused(times):
    with pytest.raises(jd.JaxdelayError, match=r"'01/02/2024'.*day or the month first"):
        times("Date", ["01/02/2024", "01/03/2024", "01/04/2024"])


def test_a_time_that_cannot_be_read_is_shown(times):
    with pytest.raises(jd.JaxdelayError, match="line 2: 'noon' in 'Time'"):
        times("Time", ["noon", "later"])


def test_a_row_counter_is_not_taken_for_seconds(times):
    with pytest.raises(jd.JaxdelayError, match=r"time=.*dt="):
        times("sample", range(4))
    assert times("sample", range(4), dt=0.5).tolist() == [0, 0.5, 1, 1.5]
    assert times("sample", range(4), time="sample", time_unit="ms").tolist() == [0, 0.001, 0.002, 0.003]
