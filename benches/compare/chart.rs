//! Grouped bar charts.

use std::path::Path;

use ebbcache::BoxError;
use plotters::prelude::*;

/// A group's label, and each bar's name and height. The first row has every bar.
pub type Row = (String, Vec<(&'static str, f64)>);

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(190, 190, 190),
    RGBColor(86, 180, 233),
];
/// A group is this many bars wide, with its gap.
const PITCH: usize = COLOURS.len() + 2;

pub fn draw(path: &Path, title: &str, rows: &[Row]) -> Result<(), BoxError> {
    let area = SVGBackend::new(path, (880, 380)).into_drawing_area();
    area.fill(&WHITE)?;
    let tallest = rows.iter().flat_map(|(_, bars)| bars).map(|bar| bar.1).fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(40)
        .build_cartesian_2d((0..rows.len() * PITCH).into_segmented(), 0.0..tallest * 1.1)?;
    let label = |x: &SegmentValue<usize>| match x {
        SegmentValue::CenterOf(x) if x % PITCH == PITCH / 2 => rows[x / PITCH].0.clone(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_x_mesh()
        .y_max_light_lines(0)
        .set_all_tick_mark_size(0)
        .x_labels(rows.len() * PITCH + 1)
        .x_label_formatter(&label)
        .y_label_formatter(&|y| format!("{y:.0}"))
        .label_style(("sans-serif", 15))
        .draw()?;
    for (place, ((name, _), colour)) in rows[0].1.iter().zip(COLOURS).enumerate() {
        let bars = rows
            .iter()
            .enumerate()
            .filter_map(|(group, (_, bars))| Some((group * PITCH + place + 1, bars.get(place)?.1)));
        chart
            .draw_series(Histogram::vertical(&chart).style(colour.filled()).margin(1).data(bars))?
            .label(*name)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 12, y + 5)], colour.filled()));
    }
    let height = |row: Option<&Row>| row.map_or(0.0, |(_, bars)| bars[0].1);
    let corner = match height(rows.first()) < height(rows.last()) {
        true => SeriesLabelPosition::UpperLeft,
        false => SeriesLabelPosition::UpperRight,
    };
    let mut legend = chart.configure_series_labels();
    legend.position(corner).background_style(WHITE).label_font(("sans-serif", 15)).draw()?;
    Ok(area.present()?)
}
