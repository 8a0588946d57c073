#include "tests/fuzz/mutator.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_format.h"

namespace fp8serve {
namespace {

template <class Node>
void ListNodes(Node& node, std::vector<Node*>& nodes) {
  nodes.push_back(&node);
  for (Node& child : node.children) ListNodes(child, nodes);
}

std::string JsonText(const Json& value) {
  if (value.kind == Json::Kind::kString) return JsonString(value.text);
  if (value.kind == Json::Kind::kReal) return absl::StrFormat("%.17g", value.real);
  const bool is_object = value.kind == Json::Kind::kObject;
  if (!is_object && value.kind != Json::Kind::kArray) return value.Describe();
  std::string text;
  for (const Json& child : value.children) {
    if (!text.empty()) text += ',';
    if (is_object) text += JsonString(child.key) + ':';
    text += JsonText(child);
  }
  return is_object ? '{' + text + '}' : '[' + text + ']';
}

}  // namespace

int64_t Mutator::Integer(int64_t usual) {
  const auto bits = static_cast<uint64_t>(usual);
  const uint64_t edge = uint64_t{1} << Below(64);
  const uint64_t choices[] = {0,        1,        Below(40), Below(40), bits + 1, bits - 1,
                              bits * 2, bits / 2, -bits,     edge,      edge - 1, edge + bits};
  return static_cast<int64_t>(Pick(choices));
}

void Mutator::EditShape(std::vector<int64_t>& shape) {
  if (shape.empty() || OneIn(5)) {
    shape.insert(shape.begin() + Below(shape.size() + 1), OneIn(2) ? 1 : Integer(1));
  } else if (OneIn(5)) {
    shape.erase(shape.begin() + Below(shape.size()));
  } else if (OneIn(5)) {
    std::swap(shape.front(), shape.back());
  } else {
    int64_t& size = Pick(shape);
    size = Integer(size);
  }
}

void Mutator::EditValues(std::string& bytes) {
  // The largest, the smallest, Inf and NaN, of FP32, then BF16, FP16 and FP8 side by side.
  static constexpr uint32_t kFloats[] = {0x7F7FFFFF, 0xFF7FFFFF, 0x00000001, 0x7F800000,
                                         0x7FC00000, 0x7F7F7F7F, 0x00010001, 0x7F807F80,
                                         0x7BFF7BFF, 0x7C007C00, 0x7E7E7E7E, 0x80000000};
  const size_t width = OneIn(3) ? 8 : 4;
  const int64_t value = width == 8 || OneIn(4) ? Integer(1) : Pick(kFloats);
  if (bytes.size() < width) return;
  const size_t stride = OneIn(3) ? width : bytes.size();
  for (size_t at = Below(stride / width) * width; at + width <= bytes.size(); at += stride) {
    std::memcpy(&bytes[at], &value, width);
  }
}

void Mutator::EditScalar(Json& value) {
  static constexpr double kReals[] = {0, 1e-320, 1e-45, 1e-30, 0.5, 1, 1e9, 3e38, 1e39, 1e308, -1};
  if (value.kind == Json::Kind::kBool) {
    value.integer ^= 1;
  } else if (value.kind == Json::Kind::kString) {
    EditBytes(value.text);
  } else if (value.kind == Json::Kind::kReal || OneIn(6)) {
    value = {.kind = Json::Kind::kReal, .real = Pick(kReals), .key = value.key};
  } else {
    value = {.kind = Json::Kind::kInteger, .integer = Integer(value.integer), .key = value.key};
  }
}

void Mutator::EditJson(std::string& text, const Json& donor) {
  absl::StatusOr<Json> root = ParseJson(text, "");
  if (!root.ok()) return EditBytes(text);
  std::vector<Json*> nodes;
  ListNodes(*root, nodes);
  std::vector<const Json*> gifts;
  ListNodes(donor, gifts);

  Json& node = *Pick(nodes);
  if (OneIn(4)) {
    // A member goes beside the one of its name, or else to the top.
    const Json& gift = *Pick(gifts);
    std::erase_if(nodes, [&](const Json* each) { return each->Find(gift.key) == nullptr; });
    Json& parent = !nodes.empty() ? *Pick(nodes) : (OneIn(2) ? *root : node);
    std::erase_if(parent.children, [&](const Json& child) { return child.key == gift.key; });
    parent.children.push_back(gift);
  } else if (OneIn(6)) {
    const std::string key = node.key;
    node = OneIn(3) ? Json() : *Pick(gifts);
    node.key = key;
  } else if (node.children.empty()) {
    EditScalar(node);
  } else if (node.kind == Json::Kind::kArray && OneIn(2)) {
    node.children.push_back(Json(Pick(node.children)));
  } else {
    node.children.erase(node.children.begin() + Below(node.children.size()));
  }
  text = JsonText(*root);
}

void FitToShape(const std::vector<int64_t>& shape, int64_t element_bytes, std::string& bytes) {
  constexpr int64_t kMostBytes = 16384;
  int64_t wanted = std::count(shape.begin(), shape.end(), 0) > 0 ? 0 : element_bytes;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(wanted, size, &wanted) || wanted > kMostBytes) return;
  }
  while (!bytes.empty() && std::ssize(bytes) < wanted) bytes += bytes;
  bytes.resize(wanted);
}

}  // namespace fp8serve
