//! Pictures of an RFB screen. The guest chooses its size and what is on it, so memory and time are bounded here.

use super::rfb::{Stream, read};
use std::io::{Error, ErrorKind, Result};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

/// The largest screen that is accepted. A picture takes three bytes a pixel.
const MOST_PIXELS: usize = 4096 * 2304;
const DEADLINE: Duration = Duration::from_secs(20);
const RAW: i32 = 0;
const NEW_SIZE: i32 = -223;
/// The message that asks for 32 bits a pixel, little-endian, with red in the lowest byte.
const SET_PIXEL_FORMAT: [u8; 20] = [0, 0, 0, 0, 32, 24, 0, 1, 0, 255, 0, 255, 0, 255, 0, 8, 16, 0, 0, 0];

pub struct Screen<S> {
    server: S,
    width: u16,
    height: u16,
}

pub struct Picture {
    width: u16,
    height: u16,
    rgb: Vec<u8>,
}

fn unusable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, why.into())
}

fn area(width: u16, height: u16) -> Result<usize> {
    let pixels = Some(usize::from(width) * usize::from(height)).filter(|pixels| (1..=MOST_PIXELS).contains(pixels));
    pixels.ok_or_else(|| unusable(format!("the screen is {width} by {height} pixels, and the limit is 4096 by 2304")))
}

/// What one rectangle of an update was.
enum Rectangle {
    Painted(usize),
    NewSize(u16, u16),
}

impl<S: Stream> Screen<S> {
    /// Starts a session on a server that is already logged in to. After an `InvalidData` error, a retry would fail too.
    pub async fn open(mut server: S) -> Result<Self> {
        let handshake = async {
            server.write_u8(1).await?;
            let (width, height) = (server.read_u16().await?, server.read_u16().await?);
            area(width, height)?;
            read::<16>(&mut server).await?;
            skip_text(&mut server).await?;
            let set_encodings = [[2, 0, 0, 2], RAW.to_be_bytes(), NEW_SIZE.to_be_bytes()].concat();
            server.write_all(&[&SET_PIXEL_FORMAT[..], &set_encodings].concat()).await?;
            Ok(Self { server, width, height })
        };
        timeout(DEADLINE, handshake).await?
    }

    /// Takes a picture. After an error, such as a change of size in mid-picture, the screen has to be opened again.
    pub async fn capture(&mut self) -> Result<Picture> {
        timeout(DEADLINE, self.receive()).await?
    }

    async fn receive(&mut self) -> Result<Picture> {
        let Self { server, width, height } = self;
        server.write_all(&[[3, 0], [0, 0], [0, 0], width.to_be_bytes(), height.to_be_bytes()].concat()).await?;
        let (mut picture, mut painted, mut was_resized) = (Picture::blank(*width, *height)?, 0, false);
        while painted < picture.area() {
            match server.read_u8().await? {
                0 => {
                    server.read_u8().await?;
                    for _ in 0..server.read_u16().await? {
                        match picture.paint(server).await? {
                            Rectangle::Painted(area) => painted += area,
                            Rectangle::NewSize(across, down) if (across, down) == (*width, *height) => {}
                            // QEMU greets with a width that is rounded up to 16, and corrects it before it answers.
                            Rectangle::NewSize(across, down) if painted == 0 && !was_resized => {
                                (picture, was_resized) = (Picture::blank(across, down)?, true);
                                (*width, *height) = (across, down);
                            }
                            Rectangle::NewSize(..) => return Err(Error::other("the screen keeps changing its size")),
                        }
                        if painted > picture.area() * 2 {
                            return Err(unusable("the display sends more than was asked for"));
                        }
                    }
                }
                // Message 2 rings the bell.
                2 => {}
                // Message 3 carries the clipboard's text.
                3 => {
                    read::<3>(server).await?;
                    skip_text(server).await?;
                }
                other => return Err(unusable(format!("the display sent a message of the unknown type {other}"))),
            }
        }
        Ok(picture)
    }
}

async fn skip_text(server: &mut impl Stream) -> Result<()> {
    let length = server.read_u32().await?;
    tokio::io::copy(&mut server.take(length.into()), &mut tokio::io::sink()).await.map(drop)
}

impl Picture {
    fn blank(width: u16, height: u16) -> Result<Self> {
        Ok(Self { width, height, rgb: vec![0; area(width, height)? * 3] })
    }

    fn area(&self) -> usize {
        self.rgb.len() / 3
    }

    async fn paint(&mut self, server: &mut impl Stream) -> Result<Rectangle> {
        let bytes = read::<8>(server).await?;
        let place = [0, 2, 4, 6].map(|at| u16::from_be_bytes([bytes[at], bytes[at + 1]]));
        let [left, top, width, height] = place.map(usize::from);
        match server.read_i32().await? {
            RAW if left + width <= self.width.into() && top + height <= self.height.into() => {}
            NEW_SIZE => return Ok(Rectangle::NewSize(place[2], place[3])),
            _ => return Err(unusable("the display sent what was not asked for")),
        }
        let mut row = vec![0; width * 4];
        for line in top..top + height {
            server.read_exact(&mut row).await?;
            let target = &mut self.rgb[(line * usize::from(self.width) + left) * 3..];
            for (target, [red, green, blue, _]) in target.as_chunks_mut().0.iter_mut().zip(row.as_chunks().0) {
                *target = [*red, *green, *blue];
            }
        }
        Ok(Rectangle::Painted(width * height))
    }

    /// Encodes the picture as a PNG, blocking the thread. The same pixels give the same bytes.
    pub fn png(&self) -> Result<Vec<u8>> {
        let mut png = Vec::new();
        let mut encoder = png::Encoder::new(&mut png, self.width.into(), self.height.into());
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&self.rgb)?;
        writer.finish()?;
        Ok(png)
    }
}
