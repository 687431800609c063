from streambatch.formats.parquet.writer import write_parquet as write_parquet  # HANDOVER
from streambatch.formats.tar.writer import write_tar as write_tar  # HANDOVER
from streambatch.formats.writing import Notes as Notes  # HANDOVER
from streambatch.formats.writing import column_values as column_values  # HANDOVER
