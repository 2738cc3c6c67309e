//! What Python would write: fragments of pickles, in the opcodes of protocol 0, which are text, and
//! PyTorch's archives. The fuzz targets use this file too.

use std::io::Write;

pub fn text(text: &str) -> String {
    format!("V{text}\n")
}

pub fn int(value: usize) -> String {
    format!("I{value}\n")
}

pub fn sizes(sizes: &[usize]) -> String {
    format!("({}t", sizes.iter().copied().map(int).collect::<String>())
}

pub fn dict(entries: &[(&str, String)]) -> String {
    format!("({}d", entries.iter().map(|(key, value)| text(key) + value).collect::<String>())
}

pub fn object(module: &str, class: &str, fields: &[(&str, String)]) -> String {
    format!("(i{module}\n{class}\n{}b", dict(fields))
}

pub fn zip(members: &[(&str, &[u8])]) -> Result<Vec<u8>, rawzip::Error> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for (name, bytes) in members {
        let name = format!("archive/{name}");
        let (mut entry, config) = archive.new_file(name.as_str()).start()?;
        let mut writer = config.wrap(&mut entry);
        writer.write_all(bytes)?;
        let (_, descriptor) = writer.finish()?;
        entry.finish(descriptor)?;
    }
    archive.finish()
}

/// The index of a DCP checkpoint whose one archive, all of `__0_0.distcp`, has the key `x`: a whole
/// u8 tensor of this shape, or else a value.
pub fn dcp_index(archive: &[u8], shape: Option<&[usize]>) -> String {
    let record =
        |class, fields: &[_]| object("torch.distributed.checkpoint.metadata", class, fields);
    let mut item = record("BytesStorageMetadata", &[]);
    let mut place = vec![("fqn", text("x"))];
    if let Some(shape) = shape {
        let size = sizes(shape);
        let offset = sizes(&vec![0; shape.len()]);
        let chunk =
            record("ChunkStorageMetadata", &[("offsets", offset.clone()), ("sizes", size.clone())]);
        let properties = "(itorch\nTensorProperties\n(ctorch\nuint8\ntb".to_owned();
        let fields = [("properties", properties), ("size", size), ("chunks", format!("({chunk}l"))];
        item = record("TensorStorageMetadata", &fields);
        place.push(("offset", offset));
    }
    let file = [
        ("relative_path", text("__0_0.distcp")),
        ("offset", int(0)),
        ("length", int(archive.len())),
    ];
    let storage = format!("({}{}d", record("MetadataIndex", &place), record("_StorageInfo", &file));
    let root = [("state_dict_metadata", dict(&[("x", item)])), ("storage_data", storage)];
    record("Metadata", &root) + "."
}
