#include "formats/io/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/numeric.hpp"
#include "formats/io/json.hpp"
#include "formats/io/limits.hpp"

namespace moiety::formats {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

constexpr std::pair<std::string_view, DType> kDTypes[] = {
    {"F32", DType::kF32}, {"F16", DType::kF16}, {"BF16", DType::kBF16},      {"I32", DType::kI32},
    {"I64", DType::kI64}, {"U8", DType::kU8},   {"F8_E4M3", DType::kF8E4M3}, {"F8_E8M0", DType::kF8E8M0},
};

std::optional<DType> dtype_called(std::string_view spelling) {
  for (const auto& [name, dtype] : kDTypes) {
    if (name == spelling) return dtype;
  }
  return std::nullopt;
}

std::vector<std::int64_t> sizes_in(const Json& entry, std::string_view key, const StoredTensor& tensor) {
  const Json& items = member(entry, key);
  if (!items.is_array()) bad_file(*tensor.file, "tensor {} has no {}", in_quotes(tensor.name), key);
  std::vector<std::int64_t> sizes;
  for (const Json& item : items) {
    sizes.push_back(integer_of(item).value_or(-1));
    if (sizes.back() < 0) {
      bad_file(*tensor.file, "tensor {} has an invalid entry in its {}: {}", in_quotes(tensor.name), key,
               in_quotes(json_text(item)));
    }
  }
  return sizes;
}

// The size of a dtype that we do not know cannot be checked here. Such a tensor is read only as bytes, within
// offsets that have been checked.
void check_size(const StoredTensor& tensor) {
  const std::optional<DType> dtype = dtype_called(tensor.dtype);
  if (!dtype) return;
  std::int64_t bytes = size_of(*dtype);
  bool overflow = false;
  for (const std::int64_t size : tensor.shape) {
    overflow |= __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes);
  }
  if (overflow) bad_file(*tensor.file, "the shape of tensor {} is too large", in_quotes(tensor.name));
  if (std::ranges::count(tensor.shape, 0) > 0) bytes = 0;
  if (bytes != tensor.bytes) {
    bad_file(*tensor.file, "tensor {} needs {} bytes for its shape and dtype, but its offsets span {}",
             in_quotes(tensor.name), bytes, tensor.bytes);
  }
}

void describe(StoredTensor& tensor, const Json& entry, std::int64_t data_start) {
  const std::int64_t data_bytes = tensor.source->size() - data_start;
  const fs::path& file = *tensor.file;
  if (tensor.name.size() > kMaxNameBytes) {
    bad_file(file, "the name of tensor {} is longer than the limit of {} bytes", in_quotes(tensor.name), kMaxNameBytes);
  }
  const auto* dtype = string_of(member(entry, "dtype"));
  if (dtype == nullptr) bad_file(file, "tensor {} has no dtype", in_quotes(tensor.name));
  tensor.dtype = *dtype;
  tensor.shape = sizes_in(entry, "shape", tensor);
  const std::vector<std::int64_t> offsets = sizes_in(entry, "data_offsets", tensor);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    bad_file(file, "the offsets of tensor {} are not a start and a later end", in_quotes(tensor.name));
  }
  if (offsets[1] > data_bytes) {
    bad_file(file,
             "is truncated, or its offsets are too large: tensor {} ends at byte {} of the data, and there are {}",
             in_quotes(tensor.name), offsets[1], data_bytes);
  }
  tensor.offset = data_start + offsets[0];
  tensor.bytes = offsets[1] - offsets[0];
  check_size(tensor);
}

void check_disjoint(const SafetensorsFile::Tensors& tensors) {
  std::vector<const StoredTensor*> by_start;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.bytes > 0) by_start.push_back(&tensor);
  }
  std::ranges::sort(by_start, {}, &StoredTensor::offset);
  for (std::size_t i = 1; i < by_start.size(); ++i) {
    const StoredTensor& before = *by_start[i - 1];
    if (before.offset + before.bytes > by_start[i]->offset) {
      bad_file(*before.file, "the offsets of tensors {} and {} overlap", in_quotes(before.name),
               in_quotes(by_start[i]->name));
    }
  }
}

Tensor copy_of(const StoredView& view, Device device) {
  Tensor result(view.dtype, device, std::span(view.shape.data(), view.ndim));
  view.copy_to(result);
  synchronize(device);
  return result;
}

}  // namespace

bool StoredTensor::is_float() const { return moiety::is_float(dtype_called(dtype).value_or(DType::kU8)); }

TensorView StoredTensor::outline() const {
  const std::optional<DType> known = dtype_called(dtype);
  if (!known) unsupported(*file, "tensor {} has dtype {}, which is not supported", in_quotes(name), in_quotes(dtype));
  if (shape.size() > TensorView::kMaxDims) {
    unsupported(*file, "tensor {} has {} axes, and the limit is {}", in_quotes(name), shape.size(),
                TensorView::kMaxDims);
  }
  return shape.empty() ? TensorView::contiguous(nullptr, *known, {}, {1})
                       : TensorView::contiguous(nullptr, *known, {}, shape);
}

StoredView StoredTensor::view() const { return {*source, name, offset, outline()}; }

StoredView StoredTensor::byte_view(std::initializer_list<std::int64_t> byte_shape) const {
  const TensorView as_bytes = TensorView::contiguous(nullptr, DType::kU8, {}, byte_shape);
  if (as_bytes.elements() != bytes) {
    bad_file(*file, "tensor {} needs {} bytes for its shape and dtype, but its offsets span {}", in_quotes(name),
             as_bytes.elements(), bytes);
  }
  return {*source, name, offset, as_bytes};
}

StoredView StoredTensor::float_view() const {
  if (!is_float()) {
    unsupported(*file, "tensor {} has dtype {}; expected F32, F16 or BF16", in_quotes(name), in_quotes(dtype));
  }
  return view();
}

Tensor StoredTensor::read(Device device) const { return copy_of(view(), device); }

detail::RawTensor StoredTensor::read_raw(DType used_as) const {
  const StoredView all = byte_view({bytes});
  const Tensor memory = copy_of(all, {});
  if (is_float()) {
    const DType own = *dtype_called(dtype);
    all.check_narrowing(TensorView::contiguous(memory.view().data, own, {}, {bytes / size_of(own)}), used_as);
  }
  return {dtype, shape, memory};
}

std::string_view spelling_of(DType dtype) {
  return std::ranges::find(kDTypes, dtype, &std::pair<std::string_view, DType>::second)->first;
}

std::string read_header(const File& file) {
  const std::string start = file.read(0, kLengthBytes);
  if (start.size() < kLengthBytes) bad_file(file.path(), "is truncated: it has only {} bytes", start.size());
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02")) {
      bad_file(file.path(), "is a pickled PyTorch file, not safetensors; pickles can run code, and are never read");
    }
    bad_file(file.path(), "is not a safetensors file, or is corrupt: its header claims {} bytes, and the limit is {}",
             length, kMaxJsonBytes);
  }
  if (length > file.size() - kLengthBytes) {
    bad_file(file.path(), "is truncated: its header claims {} bytes, and the file has {}", length, file.size());
  }
  return file.read(kLengthBytes, static_cast<std::int64_t>(length));
}

std::vector<std::string> names_in_header(const File& file) {
  const Json header = parse_json(read_header(file), file.path());
  std::vector<std::string> names;
  for (const auto& [name, entry] : members_of(header)) names.emplace_back(name);
  return names;
}

SafetensorsFile::SafetensorsFile(const fs::path& path) : own_file_(std::make_unique<File>(path)), file_(*own_file_) {
  read_tensors();
}

SafetensorsFile::SafetensorsFile(const File& file) : file_(file) { read_tensors(); }

void SafetensorsFile::read_tensors() {
  const std::string header = read_header(file_);
  const Json entries = parse_json(header, file_.path());
  const std::string* mark = string_of(member(member(entries, "__metadata__"), "moiety"));
  const bool has_values = mark == nullptr || *mark != "no values";
  for (const auto& [name, entry] : members_of(entries)) {
    if (name == "__metadata__") continue;
    const auto [place, is_new] = tensors_.try_emplace(std::string(name));
    if (!is_new) bad_file(file_.path(), "has two tensors called {}", in_quotes(name));
    place->second = {.file = &file_.path(), .name = place->first, .source = &file_, .has_values = has_values};
    describe(place->second, entry, static_cast<std::int64_t>(kLengthBytes + header.size()));
  }
  check_disjoint(tensors_);
}

const StoredTensor* SafetensorsFile::find(std::string_view name) const {
  const auto place = tensors_.find(name);
  return place == tensors_.end() ? nullptr : &place->second;
}

const StoredTensor& SafetensorsFile::at(std::string_view name) const {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) bad_file(file_.path(), "has no tensor {}", in_quotes(name));
  return *tensor;
}

void write_safetensors(const fs::path& path, std::span<const NamedTensor> tensors) {
  std::vector<std::string_view> parts(2);  // the header's length and the header come first
  std::vector<Tensor> copies;
  Json::object_t entries;
  entries.reserve(tensors.size());
  std::int64_t offset = 0;
  for (const auto& [name, given] : tensors) {
    const bool in_place = given.device.kind == DeviceKind::kCpu && given.is_contiguous();
    const TensorView tensor = in_place ? given : copies.emplace_back(copy_of(given, {})).view();
    const std::int64_t bytes = tensor.elements() * size_of(tensor.dtype);
    parts.emplace_back(static_cast<const char*>(tensor.data), bytes);
    entries.emplace_back(name, Json{{"dtype", spelling_of(tensor.dtype)},
                                    {"shape", std::span(tensor.shape).first(tensor.ndim)},
                                    {"data_offsets", {offset, offset + bytes}}});
    offset += bytes;
  }
  std::string header = json_text(std::move(entries));
  header.resize(round_up(header.size(), kLengthBytes), ' ');
  const std::uint64_t length = header.size();
  parts[0] = {reinterpret_cast<const char*>(&length), kLengthBytes};
  parts[1] = header;
  write_atomically(path, parts);
}

}  // namespace moiety::formats
