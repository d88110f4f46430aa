#include "matmul/shapes.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <locale>
#include <optional>
#include <regex>
#include <span>
#include <system_error>

#include "usage_error.h"

namespace symfuse::cli {
namespace {

struct Record {
  int line;
  std::vector<std::string> cells;
};

using Columns = std::array<std::size_t, 3>;

constexpr std::array<std::string_view, 3> kNames = {"M", "K", "N"};

/// Not with iconv, whose header in a conda environment belongs to a library that we do not link.
std::string from_utf16(std::string_view bytes) {
  const std::size_t high = bytes[0] == '\xfe' ? 0 : 1;
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(bytes[at]); };
  std::u16string units;
  for (std::size_t at = 2; at + 1 < bytes.size(); at += 2) {
    units.push_back(static_cast<char16_t>(byte(at + high) << 8 | byte(at + 1 - high)));
  }
  std::u8string text(3 * units.size(), 0);
  std::mbstate_t state{};
  const char16_t* from = nullptr;
  char8_t* to = nullptr;
  std::use_facet<std::codecvt<char16_t, char8_t, std::mbstate_t>>(std::locale::classic())
      .out(state, units.data(), units.data() + units.size(), from, text.data(), text.data() + text.size(), to);
  const std::size_t read = 2 + 2 * (from - units.data());
  if (read < bytes.size()) throw UsageError("the shapes are not valid UTF-16 at byte {}", read);
  return {text.data(), to};
}

/// UTF-8 without its byte order mark. Other 8-bit encodings pass unchanged: all that matters in them is ASCII.
std::string decode(std::string bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) return bytes.substr(3);
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return bytes;
  return from_utf16(bytes);
}

std::string trim(std::string text) {
  for (const std::string_view space : {"\xc2\xa0", "\xe2\x80\xaf", "\xa0", "\t"}) {  // No-break spaces too.
    for (std::size_t at = 0; (at = text.find(space, at)) != std::string::npos;) text.replace(at, space.size(), 1, ' ');
  }
  text.erase(text.find_last_not_of(' ') + 1);
  return text.erase(0, text.find_first_not_of(' '));
}

std::optional<Columns> as_header(const Record& record) {
  Columns columns{};
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    const auto names_it = [&](const std::string& cell) {
      return cell.size() == 1 && (cell[0] & ~0x20) == kNames[i][0];
    };
    if (std::count_if(record.cells.begin(), record.cells.end(), names_it) != 1) return std::nullopt;
    columns[i] = std::find_if(record.cells.begin(), record.cells.end(), names_it) - record.cells.begin();
  }
  return columns;
}

/// A spreadsheet's errors, such as #N/A and ###, start with # too, and so may a header.
bool is_comment(const Record& record) {
  const std::string& first = record.cells[0];
  const bool one_word = first.find(' ') == std::string::npos;
  const bool error = (one_word && first.find_first_of("/!?") != std::string::npos) ||
                     (first.ends_with("##") && record.cells.size() > 1);
  return first.starts_with('#') && !error && !as_header(record);
}

/// A spreadsheet's last rows, such as "Total" or "Average:".
bool is_summary(const Record& record) {
  static const std::regex kLabel(R"(((grand |sub-? ?)?totals?|sums?|summe|gesamt|average|avg|mean|median)\W*)",
                                 std::regex::icase);
  return std::ranges::any_of(
      record.cells, [](const std::string& cell) { return cell.size() < 20 && std::regex_match(cell, kLabel); });
}

/// The records that are neither blank nor comments. A `separator` of ' ' stands for any run of blanks.
std::vector<Record> split(const std::string& text, char separator) {
  std::vector<Record> records = {{1, {""}}};
  int line = 1;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    std::vector<std::string>& cells = records.back().cells;
    const bool ends_line = letter == '\n' || (letter == '\r' && text[i + 1] != '\n');
    line += ends_line ? 1 : 0;
    if (letter == '"' && (quoted || text[i - (i > 0 ? 1 : 0)] == '"' || trim(cells.back()).empty())) {
      quoted = !quoted;
    } else if (ends_line && !quoted) {
      records.push_back({line, {""}});
    } else if (!quoted && (letter == separator || (separator == ' ' && letter == '\t'))) {
      if (separator != ' ' || !cells.back().empty()) cells.emplace_back();
    } else if (letter != '\r' && letter != '\x1a') {
      cells.back() += letter;
    }
  }
  for (Record& record : records) {
    std::transform(record.cells.begin(), record.cells.end(), record.cells.begin(), trim);
    while (!record.cells.empty() && record.cells.back().empty()) record.cells.pop_back();
  }
  std::erase_if(records, [](const Record& record) { return record.cells.empty() || is_comment(record); });
  return records;
}

/// Reads 1792, 1792.0, 1792,00, 1.792E+03, 1,792 and 1 792. Not 1.000, nor 1,000 unless commas separate the cells: that
/// could be one, or a thousand.
std::optional<int64_t> as_size(const std::string& cell, char separator) {
  static const std::regex kDoubtful(R"(\d{1,3}[.,]000)");
  static const std::regex kGrouped(R"([1-9]\d{0,2}([., '_])\d{3}(\1\d{3})*)");
  static const std::regex kPlain(R"(\d+([.,]\d*)?([eE]\+?\d+)?)");
  std::string text = cell.substr(cell.starts_with('+') || cell.starts_with('\'') ? 1 : 0);
  if (text.size() > 40) return std::nullopt;
  if (std::regex_match(text, kDoubtful) && (separator != ',' || text.find(',') == std::string::npos))
    return std::nullopt;
  if (std::regex_match(text, kGrouped)) std::erase_if(text, [](char letter) { return letter < '0' || letter > '9'; });
  if (!std::regex_match(text, kPlain)) return std::nullopt;
  std::replace(text.begin(), text.end(), ',', '.');
  const double value = std::strtod(text.c_str(), nullptr);
  if (value > 1e12 || value != std::floor(value)) return std::nullopt;
  return static_cast<int64_t>(value);
}

std::vector<MatmulShape> read_rows(const std::string& name, std::span<const Record> records, const Columns& columns,
                                   std::size_t width, char separator) {
  std::vector<MatmulShape> shapes;
  for (const Record& record : records) {
    if (as_header(record) == columns) continue;  // Where two files were joined.
    if (is_summary(record)) continue;
    if (record.cells.size() > width) {
      throw UsageError("{}, line {}: it has {} values, but the table has {} columns", name, record.line,
                       record.cells.size(), width);
    }
    std::array<int64_t, 3> sizes{};
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const std::string cell = columns[i] < record.cells.size() ? record.cells[columns[i]] : "";
      const std::optional<int64_t> size = as_size(cell, separator);
      if (!size)
        throw UsageError("{}, line {}: {} is \"{}\", expected a whole number such as 1000", name, record.line,
                         kNames[i], cell);
      sizes[i] = *size;
    }
    shapes.push_back({sizes[0], sizes[1], sizes[2]});
  }
  if (shapes.empty()) throw UsageError("{} has no shapes below its header", name);
  return shapes;
}

}  // namespace

std::vector<MatmulShape> read_shapes(const std::filesystem::path& path) {
  constexpr std::size_t kLongest = 16 << 20;
  std::ifstream file(path, std::ios::binary);
  std::string bytes(kLongest + 1, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  if (bytes.size() > kLongest) throw UsageError("{} is longer than the limit of 16 MiB", path.string());
  if (!file.eof()) throw UsageError("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  const std::string text = decode(std::move(bytes));

  // The separator is the one with which a header appears. Titles above that are skipped.
  constexpr std::string_view kSeparators = ",;\t| ";
  for (const char separator : kSeparators) {
    const std::vector<Record> records = split(text, separator);
    const auto header = std::find_if(records.begin(), records.end(), as_header);
    if (header != records.end())
      return read_rows(path.string(), {header + 1, records.end()}, *as_header(*header), header->cells.size(),
                       separator);
  }
  for (const char separator : kSeparators) {
    const std::vector<Record> records = split(text, separator);
    if (records.empty() || records[0].cells.size() != 3 || !as_size(records[0].cells[0], separator)) continue;
    return read_rows(path.string(), records, {0, 1, 2}, 3, separator);
  }
  throw UsageError("{} has no header with the columns M, K and N, and does not start with three numbers",
                   path.string());
}

}  // namespace symfuse::cli
