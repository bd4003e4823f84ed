import itertools

import pytest

from fastopt.cli.counts import read_counts


@pytest.fixture
def read(tmp_path):
    def run(text, column=None, encoding="utf-8"):
        path = tmp_path / "counts.csv"
        path.write_bytes(text.encode(encoding))
        return read_counts(path, column)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "13\n0\n8",
        "My phone\n\ntext messages\n13\n0\n8\n",
        "My phone,\n1,13\n2,0\n3,8\n",
        ",texts\n0,13\n1,0\n2,8\n",
        ",texts\n2024-01-03,8\n2024-01-02,0\n2024-01-01,13\n",
        "texts\r\n13\r\n0\r\n8\r\n\r\n",
        "1.300000000000000000e+01\n0.000000000000000000e+00\n8.000000000000000000e+00\n",
        "day,count\n1,13\n2,0\n3,8\n",
        "1,13\r2,0\r3,8\r",
        '"Count","day"\n"13","1"\n"0","2"\n"8","3"\n',
        "sep=;\nTag;Anzahl;\n1;13,0;\n;;\n2;0,0;\n3;8,0;\n",
        "# From my phone\ndate\ttexts\n2024-01-30\t13\n2024-01-31\t0\n2024-02-01\t8\n",
        "Texts, 2024\n\nday,count\n1,13\n2,0\n3,8\n",
        "day   count\n  1    13.0\n  2     0.0\n  3     8.0\n",
        "texts,date,remarks\n13,2024-01-30,busy\n0,2024-01-31,\n8,2024-02-01,\n",
        ",day,count\n0,1,13\n1,2,0\n2,3,8\n",
        'date,texts,remarks\n2024-01-30,13,\n2024-01-31,0,"ill; at home"\n2024-02-01,8,\n',
        "name,texts\nAnn,13\nBo,0\nCy,8\n",
        "temperature,day,count\n4.5,2,0\n3.1,1,13\n4.5,3,8\n",
        "year,count\n1990,13\n1995,0\n2000,8\n",
    ],
)
def test_the_ways_that_people_write_counts(read, text):
    assert read(text) == [13, 0, 8]


@pytest.mark.parametrize(
    "times",
    [
        ("1", "2", "3"),
        ("9.0", "10.0", "11.0"),
        ("2024-01-31", "2024-02-01", "2024-02-02"),
        ("20240131", "20240201", "20240202"),
        ("1/31/2024", "2/1/2024", "2/2/2024"),
        ("31/01/24", "01/02/24", "02/02/24"),
        ("31.01.2024", "01.02.2024", "02.02.2024"),
        ("1/1/2024", "1/2/2024", "1/3/2024"),  # Days or months, the order is the same.
        ("2023-01-31", "2023-02-28", "2023-03-31"),
        ("Dec 2023", "Jan 2024", "Feb 2024"),
        ("2024-03-30 00:00+01:00", "2024-03-31 00:00+01:00", "2024-04-01 00:00+02:00"),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize(
    ("header", "row"),
    [("Tag,count", "{t},{c}"), ("count;when", "{c};{t}"), (",Tag,Anzahl", "{i},{t},{c}")],
)
def test_rows_in_any_order_are_put_in_order_of_time(read, times, header, row):
    for pairs in itertools.permutations(zip(times, [13, 0, 8], strict=True)):
        lines = [row.format(i=i, t=t, c=c) for i, (t, c) in enumerate(pairs)]
        assert read("\n".join([header, *lines])) == [13, 0, 8]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert read("année,reçus\n1,13\n2,8\n", "2" if encoding == "cp1252" else "reçus", encoding) == [
        13,
        8,
    ]


def test_a_column_by_name_or_number(read):
    text = "day,sent,received\n1,5,6\n2,7,8\n"
    assert (read(text, "Sent"), read(text, "3")) == ([5, 7], [6, 8])
    with pytest.raises(ValueError, match="column of counts; give one of 'day', 'sent'"):
        read(text, "lost")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a table"),
        ("13,0,8\n", "a line for each count"),
        ("-3\n13\n8\n", "line 1 has '-3'"),
        ("NA\n13\n8\n", "line 1 has 'na'"),
        ("1,\n2,13\n3,8\n", "line 1 has ''"),
        ("count,price\n5,7\n2,7\n", "line 3 .* repeats .* column 'time'"),
        ("PK\x03\x04\0\0", "not a table"),
        ("day,sent,received\n1,5,6\n2,7,8\n", "--column"),
        ("day,count\n1,\n2,8\n", "line 2 has ''"),
        ("count\nNA\n8\n5\n", "line 2 has 'na'"),
        ("count\n13\n#REF!\n8\n", "line 3 has '#ref!'"),
        ("count\n13\n\n8\n", "line 3 has ''"),
        ("day,count\n1,13\n2,-8\n", "line 3 has '-8'"),
        ("day,count\n1,13\n2,8.5\n", "line 3 has '8.5'"),
        ("day;count\n1;13\n2;1.000\n", "thousands separator"),
        ("day,count\n1,13\n2,1,000\n3,8\n", "line 3 has 3 cells"),
        ("day,count\n1,13\nTotal,13\n2,8\n", "line 3 has 'total' for a time"),
        ("day,2024\n1,13\n2,8\n", "line 1 has 'day' for a time"),
        ("count\nl3\n8\n", "line 2 has 'l3'"),
        ("year\n1851\n1852\n", "--column"),
        ("date,texts\n2024-01-30,\n2024-01-31,8\n", "line 2 has ''"),
        ("texts\n\n13\n8\n", "line 2 has ''"),
        ("texts\ninf\n13\n8\n", "line 2 has 'inf'"),
        ("texts\n13\n####\n8\n", "line 3 has '####'"),
        ("count\n1,200\n1,350\n2,100\n", "line 2 has 2 cells"),
        ("1,200\n1,350\n2,100\n", "line 2 .* repeats"),
        ("day,count\n1,5\n2,7\n30,2\n31,1\n", r"line 4 \(30\) leaves a gap after line 3"),
        ("date,count\n2024-01-01,5\n2024-01-02,7\n2024-03-01,2\n", "line 4 .* leaves a gap"),
        (",Tag,count\n0,1,5\n1,2,7\n2,4,2\n", "line 4 .* leaves a gap"),
        ("site,day,count\nA,1,5\nA,2,7\nB,1,2\nB,2,1\n", r"line 4 \(1\) repeats line 2"),
        ("date,count\n1/2/2024,5\n2/1/2024,7\n", "line 2 has the ambiguous date"),
        ("date,count\n1/1/2024,5\n1/2/2024,7\n1/3/2024,2\n,14\n", "line 5 has '' for a time"),
        ("Datum;count\n01.01.2024;5\n02.01.2024;7\nGesamt;12\n", "line 4 has 'gesamt'"),
        ("count,day\n5,1\n7,2\n6,Mean\n", "line 4 has 'mean' for a time"),
        ("day,count\n#1,5\n#2,7\n3,2\n4,1\n", "line 2 has '#1' for a time"),
        ("quarter,count\n2024Q2,5\n2024Q1,7\n", "line 2 has '2024q2' for a time"),
        ("month,count\n3,5\n4,7\n1,2\n2,9\n", "start over at line 4"),
        ("count\n5\n7\n2\n14\n", "line 5 looks like a total"),
        ("name,count\nAnn,5\nBo,7\nAverage,6\n", "line 4 looks like a total"),
    ],
)
def test_what_could_be_misread_is_refused(read, text, message):
    with pytest.raises(ValueError, match=f"counts.csv: .*{message}"):
        read(text)
